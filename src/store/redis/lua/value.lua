#!lua
-- The line above makes Redis refuse the whole script on a replica or at maxmemory.
--
-- This file reads and writes one log, which is one string. docs/redis-format.md has the layout.
-- The open log lives in locals, because a table per key would cost more than the decision.

local call, pack, unpack, format = redis.call, struct.pack, struct.unpack, string.format
local min, max, floor = math.min, math.max, math.floor

local MAGIC, HEADER, HEADER_BYTES = 'sw1', '>c3I4I4I4I4I4I7I7I7I7I7I7I2', 67
local FIELD_BYTES = 7
-- Running totals wrap here, well inside what a double holds exactly.
local WRAP = 2 ^ 52
-- Lua hashes every byte that it is handed, so a value is read in small pieces. The first holds the
-- header and, mostly, the oldest entry. A value that fits in it is also written whole.
local HEAD_BYTES, HEAD_LAST, BLOCK_BYTES = 144, '143', 112

local key, head, block, block_at
-- Entries first..count-1 are live. Those below `plain` cost 1 and hold only a time.
local generation, size, first, plain, count
local latest, keep, holds_from, total, shorter_since, shorter_reach

local function checksum()
  return (generation + 3 * size + 5 * first + 7 * plain + 11 * count + latest % 65521
    + keep % 65519 + holds_from % 65497 + total % 65479 + shorter_since % 65449
    + shorter_reach % 65447) % 65521
end

local function offset(index)
  if index <= plain then return HEADER_BYTES + index * FIELD_BYTES end
  return HEADER_BYTES + (2 * index - plain) * FIELD_BYTES
end

local function open(name, new_generation)
  key, block, block_at = name, '', 0
  head = call('GETRANGE', key, '0', HEAD_LAST)
  if head == '' then
    generation, size, first, plain, count = new_generation, 0, 0, 0, 0
    latest, keep, holds_from, total, shorter_since, shorter_reach = 0, 0, 0, 0, 0, 0
    return
  end
  if #head < HEADER_BYTES then error('DAMAGED') end
  local magic, sum
  magic, generation, size, first, plain, count, latest, keep, holds_from, total, shorter_since,
    shorter_reach, sum = unpack(HEADER, head)
  if magic ~= MAGIC or sum ~= checksum() or #head ~= (size < HEAD_BYTES and size or HEAD_BYTES) then
    error('DAMAGED')
  end
end

-- The bytes from `from` up to `to`, counted from 0.
local function bytes(from, to)
  if to <= #head or to <= from then return head:sub(from + 1, to) end
  local text = call('GETRANGE', key, format('%d', from), format('%d', to - 1))
  if #text ~= to - from then error('DAMAGED') end
  return text
end

local function field(at)
  if at + FIELD_BYTES <= #head then return (unpack('>I7', head, at + 1)) end
  if at < block_at or at + FIELD_BYTES > block_at + #block then
    block, block_at = bytes(at, min(at + BLOCK_BYTES, size)), at
  end
  return (unpack('>I7', block, at - block_at + 1))
end

local function time_of(index)
  local time = field(offset(index))
  if time > latest or time < holds_from then error('DAMAGED') end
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

local function header()
  return pack(HEADER, MAGIC, generation, size, first, plain, count, latest, keep, holds_from,
    total, shorter_since, shorter_reach, checksum())
end

-- Stores the header, with `tail` in place of the entries from byte `at` on.
local function save(at, tail, ttl)
  local from = offset(first)
  local live_bytes = at - from + #tail
  -- A log that has shrunk is rewritten only once it is short, so that the copy is too.
  if size > HEAD_BYTES and at + #tail <= size and (live_bytes > 1024 or 4 * live_bytes > size) then
    -- The TTL goes first: scripts don't roll back, and an entry must not outlast its key.
    call('PEXPIRE', key, ttl)
    if tail ~= '' then call('SETRANGE', key, format('%d', at), tail) end
    call('SETRANGE', key, '0', header())
    return
  end
  -- An eighth to spare makes this copy average eight entries a request. Letting Redis grow the
  -- string would double its memory.
  local kept, spare = bytes(from, at), ''
  if HEADER_BYTES + live_bytes > HEAD_BYTES then
    spare = ('\0'):rep(8 * FIELD_BYTES):rep(floor(live_bytes / (64 * FIELD_BYTES)) + 1)
  end
  first, plain, count = 0, max(plain - first, 0), count - first
  size = HEADER_BYTES + live_bytes + #spare
  call('SET', key, header() .. kept .. tail .. spare, 'PX', ttl)
end

