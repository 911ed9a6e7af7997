#!lua
-- The line above makes Redis refuse the whole script on a replica or at maxmemory.
--
-- This file reads and writes one log, which is one string. docs/redis-format.md has the layout.
-- The open log lives in locals, because a table per key would cost more than the decision.

local call, pack, unpack, sub, format = redis.call, struct.pack, struct.unpack, string.sub, string.format
local min, max, ceil, floor = math.min, math.max, math.ceil, math.floor

local MAGIC, HEADER, HEADER_BYTES = 'sw1', '>c3I4I4I4I4I7I7I7I7I7I7I2', 63
local FIELD_BYTES = 7
-- Running totals wrap here, well inside what a double holds exactly.
local WRAP = 2 ^ 52
-- A value up to this size is read and written whole. A longer one is read in blocks.
local SMALL_BYTES, SMALL_LAST, BLOCK_BYTES = 1024, '1024', 224

local key, size, head, block, block_at
-- Entries first..count-1 are live. Those below `plain` cost 1 and hold only a time.
local generation, first, plain, count
local latest, keep, holds_from, total, shorter_since, shorter_reach

local function damaged()
  error('DAMAGED', 0)
end

local function checksum()
  return (generation + 3 * first + 5 * plain + 7 * count + latest % 65521 + keep % 65519
    + holds_from % 65497 + total % 65479 + shorter_since % 65449 + shorter_reach % 65447) % 65521
end

local function offset(index)
  if index <= plain then return HEADER_BYTES + index * FIELD_BYTES end
  return HEADER_BYTES + (2 * index - plain) * FIELD_BYTES
end

local function open(name, new_generation)
  key, block, block_at = name, '', 0
  head = call('GETRANGE', key, '0', SMALL_LAST)
  size = #head
  if size == 0 then
    generation, first, plain, count = new_generation, 0, 0, 0
    latest, keep, holds_from, total, shorter_since, shorter_reach = 0, 0, 0, 0, 0, 0
    return
  end
  if size < HEADER_BYTES then damaged() end
  if size > SMALL_BYTES then size = call('STRLEN', key) end
  local magic, sum
  magic, generation, first, plain, count, latest, keep, holds_from, total, shorter_since,
    shorter_reach, sum = unpack(HEADER, head)
  if magic ~= MAGIC or sum ~= checksum() or offset(count) > size then damaged() end
end

-- The bytes from `from` up to `to`, counted from 0.
local function bytes(from, to)
  if to <= #head or to <= from then return sub(head, from + 1, to) end
  return call('GETRANGE', key, format('%d', from), format('%d', to - 1))
end

local function field(at)
  if at + FIELD_BYTES <= #head then return (unpack('>I7', head, at + 1)) end
  if at < block_at or at + FIELD_BYTES > block_at + #block then
    block, block_at = bytes(at, at + BLOCK_BYTES), at
  end
  return (unpack('>I7', block, at - block_at + 1))
end

local function time_of(index)
  local time = field(offset(index))
  if time > latest or time < holds_from then damaged() end
  return time
end

-- The summed cost of the entries from `index` on.
local function units_from(index)
  if plain == count or index == count then return count - index end
  local costed = max(index, plain)
  return costed - index + (total - field(offset(costed) + FIELD_BYTES)) % WRAP
end

-- An entry with a cost: its time, and the running total before it.
local function costed_entry(time, units_from_here)
  return pack('>I7I7', time, (total - units_from_here) % WRAP)
end

-- Stores the header, with `tail` in place of the entries from byte `at` on.
local function save(at, tail, ttl)
  local from = offset(first)
  local live_bytes = at - from + #tail
  if size > SMALL_BYTES and at + #tail <= size and live_bytes > SMALL_BYTES / 2 then
    -- The TTL goes first: scripts don't roll back, and an entry must not outlast its key.
    call('PEXPIRE', key, ttl)
    if #tail > 0 then call('SETRANGE', key, format('%d', at), tail) end
    call('SETRANGE', key, '0', pack(HEADER, MAGIC, generation, first, plain, count, latest, keep,
      holds_from, total, shorter_since, shorter_reach, checksum()))
    return
  end
  -- A long log gets a quarter to spare, so that this copy averages four entries a request.
  if HEADER_BYTES + live_bytes > SMALL_BYTES then
    local spare = string.rep(string.rep('\0', 64), ceil(live_bytes / 256))
    tail = tail .. spare
  end
  first, plain, count = 0, max(plain - first, 0), count - first
  call('SET', key, pack(HEADER, MAGIC, generation, first, plain, count, latest, keep, holds_from,
    total, shorter_since, shorter_reach, checksum()) .. bytes(from, at) .. tail, 'PX', ttl)
end

