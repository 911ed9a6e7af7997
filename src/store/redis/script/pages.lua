-- Reads and searches the pages of a long log. They keep their numbers while older ones are dropped.
--
-- Each page has a `mark`: the running total of costs at its end. A refund leaves the marks alone.
-- It is added to the pages' `node`s, which form a Fenwick tree, so it touches only a few of them.

local floor, min, max = math.floor, math.min, math.max
local REST = '<I7I7I4I6I4I6I6I4I2'
-- Running totals wrap here, well inside what a double holds exactly.
local WRAP = 2 ^ 52
-- Redis frees about this many pages in a tenth of a millisecond.
local MOST_DROPPED = 8192

-- `sealed` is the running total of all that went into pages, and `refunded` is
-- `refunded_after(first)`. Before the first page, `expired` more wait to be dropped.
local cache, sealed, refunded, expired, last_refunded
-- See sweep.lua and format1.lua.
local slack, gap_start, gap_stop, format_1_pages

local editor, define_editor

-- A page's index in the list. Redis walks there from the nearer end, past 2,000 pages in 2 µs.
local function place(number)
  long.work = long.work + 1 + min(number - first + expired, next_page - number) / 2000
  return ('%d'):format(number - next_page - 1)
end

-- Scripts don't roll back. So before a list is changed in several commands, the later ones are tried
-- in forms that change nothing. Once in a run is enough, since they fail only by being forbidden.
local has_rehearsed
local function rehearse()
  if has_rehearsed then return end
  call('PEXPIRE', open_key, '1', 'GT')
  call('LTRIM', open_key, '0', '-1')
  call('LSET', open_key, '-1', call('LINDEX', open_key, '-1'))
  has_rehearsed = true
end

local function time_at(page, at)
  return page.base + unpack(UINT[page.time_bytes], page.text, at)
end

-- A page that refunds have emptied keeps a time in its `base`, to be found by.
local function latest_in(page)
  return page.start < page.stop and time_at(page, page.stop - page.width) or page.base
end

-- The first position in `page` whose time is after `edge`.
local function after(page, edge)
  return seek(page.text, page.start, page.stop, page.width, UINT[page.time_bytes], edge - page.base)
end

-- The cost of the entries in `page` from position `at` on.
local function units_from(page, at)
  return units_between(page.text, at, page.stop, page.width, page.width - page.time_bytes)
end

local function read(number)
  local page = cache[number]
  if page then return page end
  if number <= format_1_pages then
    page = (editor or define_editor()).read_format_1(number)
  else
    local text = call('LINDEX', open_key, place(number))
    local stop = #text - PAGE_BYTES + 1
    local width, time_bytes, base, mark, node = unpack(PAGE, text, stop)
    page = { text = text, start = width - time_bytes + 1, stop = stop, width = width,
      time_bytes = time_bytes, base = base, mark = mark, node = node }
  end
  if (page.stop - page.start) % page.width ~= 0 or latest_in(page) > paged_until then
    error('DAMAGED')
  end
  cache[number] = page
  return page
end

-- The lowest bit that is set in `number`, which is known to be at least `span`. A page's node has
-- the refunds in that many pages, from itself on.
local function span_of(number, span)
  while number % (2 * span) == 0 do span = 2 * span end
  return span
end

-- All that has been refunded from the pages after this one.
local function refunded_after(number)
  if number == first then return refunded end
  local sum, span = 0, 1
  number = max(number, format_1_pages) + 1
  while number <= last_refunded do
    span = span_of(number, span)
    sum, number = (sum + read(number).node) % WRAP, number + span
  end
  return sum
end

local function units_after(number)
  return (sealed - read(number).mark - refunded_after(number)) % WRAP
end

-- The first page whose `range` ends above `goal`, or `next_page`. Ranges rise from `below` to
-- `above`. It guesses as if they rose evenly, and bisects if that does not find the page soon.
local function search(range, goal, below, above)
  local low, high, guesses = first, next_page, 4
  while low < high do
    local share = guesses > 0 and above > below and max(goal - below, 0) / (above - below) or 0.5
    local number = min(low + floor((high - low) * share), high - 1)
    local in_gap = number >= gap_start and number < gap_stop
    if in_gap then number = gap_start - 1 end
    local from, to = range(number)
    if to <= goal then
      low, below = in_gap and gap_stop or number + 1, to
    elseif from > goal then
      high, above = number, from
    else
      return number
    end
    guesses = guesses - 1
  end
  return high
end

local function time_range(number)
  local page = read(number)
  return page.start < page.stop and time_at(page, page.start) or page.base, latest_in(page)
end

-- A page's range of units, negated so that it rises with the page number, as `search` needs.
local function units_range(number)
  local page, later = read(number), units_after(number)
  return -later - units_from(page, page.start), -later
end

-- The first page that has at most `may_stay` units after it.
local function page_leaving(may_stay)
  return search(units_range, -may_stay - 1, -units, 0)
end

-- The first page after this one that has entries, if any does.
local function next_in_use(number)
  local later = units_after(number)
  return later > 0 and page_leaving(later - 1)
end

-- The page of the first entry after `edge`, if there is one.
local function page_after(edge)
  local number = cache[first] and latest_in(cache[first]) > edge and first
    or search(time_range, edge, oldest, paged_until)
  if number == next_page then return nil end
  return read(number).start < read(number).stop and number or next_in_use(number)
end

-- Moves the front of the log to the first entry after `edge`.
local function advance(edge)
  local number = paged_until > edge and read(first) and page_after(edge)
  units, rest = 0, nil
  if not number then return end
  refunded, expired, first = refunded_after(number), expired + number - first, number
  if gap_start > 0 and gap_start <= first then gap_start, gap_stop = first + 1, first + 1 end
  local page = read(first)
  local at = after(page, edge)
  oldest, units = time_at(page, at), units_from(page, at) + units_after(first)
  oldest_at = first > format_1_pages and at or 0
end

local function rest_checksum()
  return (sealed + refunded + expired + last_refunded + slack + gap_start + gap_stop
    + format_1_pages) % 65521
end

pages = { advance = advance }

function pages.unpack_rest()
  local checksum
  sealed, refunded, expired, last_refunded, slack, gap_start, gap_stop, format_1_pages, checksum =
    unpack(REST, rest)
  if checksum ~= rest_checksum() then error('DAMAGED') end
  cache, is_rest_unpacked = {}, true
end

-- Drops some expired pages first, so that the state which is stored counts what is left.
function pages.pack_rest()
  if expired > 0 then
    local dropped = min(expired, MOST_DROPPED)
    rehearse()
    call('LTRIM', open_key, place(first - expired + dropped), '-1')
    expired, long.work = expired - dropped, long.work + dropped / 128
  end
  return pack(REST, sealed, refunded, expired, last_refunded, slack, gap_start, gap_stop,
    format_1_pages, rest_checksum())
end

-- As in long.lua, for an edge among the pages.
function pages.count(edge, used, time)
  local number = page_after(edge)
  if not number then return used, time end
  local page = read(number)
  local at = after(page, edge)
  return used + units_from(page, at) + units_after(number), time_at(page, at)
end

-- The time of the first entry that has at most `may_stay` units after it, in a log with more than
-- that. `page` has the newest entries.
function pages.time_leaving(page, may_stay)
  local newest = units_from(page, page.start)
  if newest <= may_stay then
    local number = page_leaving(may_stay - newest)
    page, may_stay = read(number), may_stay - newest - units_after(number)
  end
  local width, time_bytes = page.width, page.time_bytes
  local at, field = page.stop - width * (may_stay + 1), UINT[width - time_bytes]
  if field then
    local below = unpack(field, page.text, page.stop - width + time_bytes) - may_stay - 1
    local first_total, totals_stop = page.start + time_bytes, page.stop + time_bytes
    at = seek(page.text, first_total, totals_stop, width, field, below) - time_bytes
  end
  return time_at(page, at)
end

-- A former quota can keep more units than the totals hold. The oldest go, because those after them
-- are far above any limit already.
function pages.forget_surplus()
  local page = read(page_leaving(2 ^ 50))
  advance(time_at(page, page.start) - 1)
end

function pages.editor()
  return editor or define_editor()
end

