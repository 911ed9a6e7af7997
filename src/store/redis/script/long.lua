-- A long log is a list: pages of entries, and then a head. The head is a short log of the newest
-- entries, and then the state of the pages. This file has what most calls need of it.

local FRONT, PAGE, PAGE_BYTES = '<I7I7I7I6I6I2I2', '<BBI7I7I7', 23
local STATE_BYTES, REST_BYTES = 83, 46

-- The open log. Its pages from `first` up to `next_page` are live. Their entries span the times
-- from `oldest` to `paged_until`, and cost `units`. The oldest is at position `oldest_at` of its
-- page, or that is 0 for a page of format 1.
local open_key, head, oldest, paged_until, units, first, next_page, oldest_at
-- The state in packed form, or nil where it has changed: the numbers above, and those of pages.lua.
local front, rest
local pages, define_pages, is_rest_unpacked

-- The functions of pages.lua. They can work on the open log if it `is_long`.
local function with_pages(is_long)
  pages = pages or define_pages()
  if is_long and not is_rest_unpacked then pages.unpack_rest() end
  return pages
end

-- Returns the head's short log, and the time up to which entries are in pages.
local function open(key, last, details)
  open_key, is_rest_unpacked = key, false
  if last:find('^sw1') then return with_pages().editor().migrate(last, details) end
  head = last:sub(1, -STATE_BYTES - 1)
  front, rest = last:sub(-STATE_BYTES, -REST_BYTES - 1), last:sub(-REST_BYTES)
  local checksum
  oldest, paged_until, units, first, next_page, oldest_at, checksum = unpack(FRONT, front)
  if checksum ~= (oldest + paged_until + units + first + next_page + oldest_at) % 65521 then
    error('DAMAGED')
  end
  return head, paged_until
end

-- The same, if that log is still open.
local function reopen(key)
  if key == open_key then return head, paged_until end
end

-- Stores the head. A group's `write` is deferred and may never happen, so the log is then closed,
-- to be read again.
local function save(value, write)
  if not rest then front, rest = nil, pages.pack_rest() end
  head, front = value, front or pack(FRONT, oldest, paged_until, units, first, next_page, oldest_at,
    (oldest + paged_until + units + first + next_page + oldest_at) % 65521)
  write('LSET', open_key, '-1', head .. front .. rest)
  if write ~= call then open_key = nil end
end

-- Whether saving will also drop pages, which cannot be deferred to a group's commit.
local function save_will_trim()
  return not rest
end

-- The cost of the entries from one position up to another.
local function units_between(text, from, to, width, total_bytes)
  if total_bytes == 0 then return (to - from) / width end
  local field = UINT[total_bytes]
  return unpack(field, text, to - total_bytes) - unpack(field, text, from - total_bytes)
end

-- Forgets the entries up to `edge`. Returns whether the pages have any left.
local function expire(edge)
  if units > 0 and oldest <= edge and oldest_at > 0 then
    local text = call('LINDEX', open_key, ('%d'):format(first - next_page - 1))
    local stop = #text - PAGE_BYTES + 1
    local width, time_bytes, base = unpack(PAGE, text, stop)
    local at = seek(text, oldest_at, stop, width, UINT[time_bytes], edge - base)
    if at < stop then
      units = units - units_between(text, oldest_at, at, width, width - time_bytes)
      oldest, oldest_at, front = base + unpack(UINT[time_bytes], text, at), at, nil
      if oldest > paged_until or units <= 0 then error('DAMAGED') end
    end
  end
  if units > 0 and oldest <= edge then with_pages(true).advance(edge) end
  if units > 2 ^ 51 then with_pages(true).forget_surplus() end
  return units > 0
end

-- Adds the pages' entries after `edge` to a count of the head's, whose oldest is at `time`.
local function count(edge, used, time)
  if edge < oldest then return used + units, oldest end
  return with_pages(true).count(edge, used, time)
end

-- `work` counts what this run has done beyond appending, in steps of about 2 µs.
long = { open = open, reopen = reopen, save = save, expire = expire, count = count,
  save_will_trim = save_will_trim, pages = with_pages, work = 0 }

