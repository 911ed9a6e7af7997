#!lua
-- The line above makes Redis refuse the whole script on a replica or at maxmemory.
--
-- mod.rs joins the files of this folder into one script. docs/redis-format.md has the layout of
-- what it stores. Times are microseconds.

-- `spread` is Lua's own `unpack`, which turns a table into arguments. Here `unpack` reads bytes.
local KEYS, spread = KEYS, unpack
local call, pack, unpack = redis.call, struct.pack, struct.unpack

-- The time or -1, a random number, the TTL's margin in ms, and then the steps that call.rs
-- describes. `unpack` adds one more number at the end, which means nothing here.
local args = { unpack(('<d'):rep(#ARGV[1] / 8), ARGV[1]) }

-- Every call in a run is judged at this one reading of the clock.
local reading, seed, ttl_margin = args[1], args[2], args[3]
-- TTLs have a second to spare, so a log with an entry at or after this time needs no new TTL.
local ttl_holds_from = 2 ^ 53
if reading < 0 then
  local time = redis.pcall('TIME')
  if time.err then return redis.error_reply('NOTIME the script may not run TIME') end
  ttl_holds_from = time[1] * 1000000
  reading = ttl_holds_from + time[2]
end

-- If MGET is forbidden, each call goes on to fail by itself.
local values = redis.pcall('MGET', spread(KEYS))
-- For each check and count: the time, the generation, and each window's units and wait.
local numbers, numbers_len = { 0, 0, 0, 0 }, 0

