#!lua
-- The line above makes Redis refuse the whole script on a replica or at maxmemory.
--
-- A log is a list: full pages of entries, then a last element with the header and the newest
-- entries. docs/redis-format.md has the layout. Times are microseconds.

local spread = unpack -- Lua's own, which turns a table into arguments
local call, pack, unpack, format = redis.call, struct.pack, struct.unpack, string.format
local sub, min, max, floor = string.sub, math.min, math.max, math.floor

local MAGIC, HEADER, HEADER_BYTES = 'sw1', '>c3I4BI4I7I7I7I7I2B', 43
-- Lua hashes every byte that it is handed, so pages are small.
local FIELD_BYTES, PAGE_FIELDS, PAGE_BYTES = 7, 16, 112

local CHECK, USAGE, REFUND, RESET, EVICTION_POLICY = 1, 2, 3, 4, 5

-- Every call in a batch runs at this one reading of the clock.
local reading, seed, ttl_margin = unpack('>ddd', ARGV[1])
local is_redis_clock = reading < 0
if is_redis_clock then
  local time = redis.pcall('TIME')
  if time.err then return redis.error_reply('NOTIME the script may not run TIME') end
  reading = time[1] * 1000000 + time[2]
end

-- The list index of the element that is this far before the last. Formatting one is slow.
local PLACES = setmetatable({}, { __index = function(places, back)
  places[back] = format('%d', -1 - back)
  return places[back]
end })

local function checksum(generation, skip, count, oldest, latest, keep, holds_from, extras)
  return (generation + 3 * skip + 5 * count + latest - oldest + holds_from + keep + extras) % 65521
end

-- A TTL runs one step longer than it must, so that a busy key renews it only once a step.
local function ttl_step(keep)
  return keep < 16000000 and (keep - keep % 16) / 16 + 1 or 1000000
end

local ttl_micros, ttl_text

-- Covers an entry at `latest`, even if the clock has stepped back since.
local function renew_ttl(key, latest, keep)
  local micros = latest + keep + ttl_step(keep) - reading
  if micros ~= ttl_micros then
    ttl_micros, ttl_text = micros, format('%d', max(math.ceil(micros / 1000), 0) + ttl_margin)
  end
  call('PEXPIRE', key, ttl_text)
end

-- Whether a TTL that was set for `latest` also covers `now`.
local function ttl_covers(latest, now, keep)
  return is_redis_clock and now - now % ttl_step(keep) <= latest
end

