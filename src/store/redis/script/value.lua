-- Reads and writes any log. The open one lives in locals, because a table for each key would cost
-- more than the decision.

-- What follows the header only in a log with costs, or after a change of quota.
local EXTRAS, EXTRA_BYTES = '>I4I7I7I7', 25
local LAST_ELEMENT = HEADER .. 'c0c0'
-- Running totals wrap here, well inside what a double holds exactly.
local WRAP = 2 ^ 52
-- Lua passes at most 8,000 values to a function.
local MOST_VALUES = 1024

-- `pages` counts the full ones. `newest` holds the entries after them, and is nil with no key.
local key, pages, newest, cached, cached_number
-- The entries start `skip` fields into the first page, and first..count-1 are live. Those below
-- `plain` cost 1 and hold only a time. `oldest` is the time of the entry at `first`.
local generation, skip, first, plain, count, oldest
local latest, keep, stored_keep, holds_from, total, shorter_since, shorter_reach

local function offset(index)
  if index <= plain then return (skip + index) * FIELD_BYTES end
  return (skip + 2 * index - plain) * FIELD_BYTES
end

local function header_checksum()
  local extras = (7 * (count - plain) + total + shorter_since + shorter_reach) % 65521
  return checksum(generation, skip, count, oldest, latest, keep, holds_from, extras)
end

local function open(name, last, new_generation)
  key, cached_number, first, total, shorter_since, shorter_reach = name, nil, 0, 0, 0, 0
  if not last then
    pages, newest, generation, skip, plain, count = 0, nil, new_generation, 0, 0, 0
    oldest, latest, keep, stored_keep, holds_from = 0, 0, 0, 0, 0
    return
  end
  local magic, sum, extra_bytes
  magic, generation, skip, count, oldest, latest, keep, holds_from, sum, extra_bytes =
    unpack(HEADER, last)
  local costed = 0
  if extra_bytes == EXTRA_BYTES and #last >= HEADER_BYTES + EXTRA_BYTES then
    costed, total, shorter_since, shorter_reach = unpack(EXTRAS, last, HEADER_BYTES + 1)
  end
  stored_keep, plain, newest = keep, count - costed, sub(last, HEADER_BYTES + extra_bytes + 1)
  pages = (offset(count) - #newest) / PAGE_BYTES
  if magic ~= MAGIC or sum ~= header_checksum() or pages % 1 > 0 or #newest >= PAGE_BYTES then
    error('DAMAGED')
  end
end

local function page(number)
  if number == pages then return newest end
  if number ~= cached_number then
    cached, cached_number = call('LINDEX', key, PLACES[pages - number]), number
    if not cached or #cached ~= PAGE_BYTES then error('DAMAGED') end
  end
  return cached
end

-- The bytes from `from` up to `to`, counted from the start of the first page.
local function bytes(from, to)
  if to <= from then return '' end
  local low, high = floor(from / PAGE_BYTES), floor((to - 1) / PAGE_BYTES)
  local text = page(high)
  if low < high then
    local parts = call('LRANGE', key, PLACES[pages - low], PLACES[pages - high + 1])
    parts[#parts + 1] = text
    text = table.concat(parts)
    if #text - #parts[#parts] ~= (high - low) * PAGE_BYTES then error('DAMAGED') end
  end
  return sub(text, from - low * PAGE_BYTES + 1, to - low * PAGE_BYTES)
end

local function field(at)
  local within = at % PAGE_BYTES
  return (unpack('>I7', page((at - within) / PAGE_BYTES), within + 1))
end

local function time_of(index)
  if index == first then return oldest end
  local time = field(offset(index))
  if time > latest or time < oldest then error('DAMAGED') end
  return time
end

-- The summed cost of the entries from `index` on.
local function units_from(index)
  if plain == count or index == count then return count - index end
  local costed = index > plain and index or plain
  return costed - index + (total - field(offset(costed) + FIELD_BYTES)) % WRAP
end

-- An entry with a cost: its time, and the running total before it.
local function costed_entry(time, units_from_here)
  return pack('>I7I7', time, (total - units_from_here) % WRAP)
end

local function last_element(entries)
  if plain == count then total = 0 end
  if shorter_reach == 0 then shorter_since = 0 end
  local extras = ''
  if plain < count or shorter_reach > 0 then
    extras = pack(EXTRAS, count - plain, total, shorter_since, shorter_reach)
  end
  return pack(LAST_ELEMENT, MAGIC, generation, skip, count, oldest, latest, keep, holds_from,
    header_checksum(), #extras, extras, entries)
end

-- Appends the elements that hold `text`, from its byte `from` on.
local function append(text, from)
  local elements = {}
  for at = from, #text, PAGE_BYTES do
    local entries = sub(text, at + 1, at + PAGE_BYTES)
    elements[#elements + 1] = #entries < PAGE_BYTES and last_element(entries) or entries
    if #elements == MOST_VALUES or #entries < PAGE_BYTES then
      call('RPUSH', key, spread(elements))
      elements = {}
    end
  end
end

-- Stores the header as of `now`, with `tail` in place of the entries from byte `at` on, and drops
-- the pages that have expired.
local function save(now, at, tail)
  local from, within = offset(first), at % PAGE_BYTES
  local first_page = (from - from % PAGE_BYTES) / PAGE_BYTES
  local changed_page = (at - within) / PAGE_BYTES
  local text = within > 0 and sub(page(changed_page), 1, within) .. tail or tail
  if from == at and tail ~= '' then oldest = unpack('>I7', tail) end
  if oldest > now then error('DAMAGED') end
  skip, count = from % PAGE_BYTES / FIELD_BYTES, count - first
  plain, first = plain > first and plain - first or 0, 0

  -- The TTL goes first: scripts don't roll back, and an entry must not outlast its key.
  if keep ~= stored_keep or not ttl_covers(latest, now, keep) then renew_ttl(key, now, keep) end
  latest = now
  if not newest then
    append(text, 0)
    return renew_ttl(key, now, keep)
  end
  if first_page > 0 or changed_page < pages then
    call('LTRIM', key, PLACES[pages - first_page], PLACES[pages - changed_page])
  end
  if #text < PAGE_BYTES then return call('LSET', key, '-1', last_element(text)) end
  call('LSET', key, '-1', sub(text, 1, PAGE_BYTES))
  append(text, PAGE_BYTES)
end

