-- Keeps a log as small as its quotas allow, as src/log does.
--
-- A sweep goes through the pages from the oldest, a few each time that one is sealed. It merges
-- their entries, closes the holes that refunds have left, and writes them back further forward.
-- That leaves a gap of unused pages behind it, which is cut off when it reaches the head.

local SWEEP_PAGES = 8
-- History that only a former quota needs is merged into this many parts of `keep`.
local FORMER_PARTS = 4096
-- Above any limit, and low enough that a short log of such entries has exact totals.
local MOST_MERGED = 2 ^ 44

-- Whether no window of the quota tells these two times apart.
local function is_alike(earlier, later, details, last)
  for window = details + 4, last, 3 do
    local edge, slot = now - args[window + 1], args[window + 2]
    -- Never merge across the longest window's slots, even expired ones: a longer quota may count
    -- them.
    local has_left = window + 2 < last and later <= edge - (slot > 0 and edge % slot or 0)
    if not has_left and earlier + (slot > 0 and -earlier % slot or 0) < later then return false end
  end
  return true
end

-- Merges entries into the latest that is alike. `later` is their cost, and that of all after them.
local function merge(times, costs, later, details, last)
  local former_until, part = now - args[details], floor(keep / FORMER_PARTS) + 1
  local exact_units = 2 ^ max(exact_bits, args[details] < shorter_keep and shorter_bits or 0)
  local merged_times, merged_costs, len = {}, {}, 0
  for index, time in ipairs(times) do
    local previous = merged_times[len]
    later = later - costs[index]
    local shares_part = previous and time <= former_until and later >= exact_units
      and previous + -previous % part >= time
    if previous and merged_costs[len] + costs[index] < MOST_MERGED
      and (shares_part or is_alike(previous, time, details, last)) then
      merged_times[len], merged_costs[len] = time, merged_costs[len] + costs[index]
    else
      len = len + 1
      merged_times[len], merged_costs[len] = time, costs[index]
    end
  end
  return merged_times, merged_costs
end

-- The Fenwick nodes that cover this page. Those of the first page and earlier are never read.
local function nodes_over(number)
  local nodes, span = {}, 1
  while number > max(first, format_1_pages) do
    span = span_of(number, span)
    nodes[#nodes + 1], number = number, number - span
  end
  return nodes
end

local function set_node(number, node)
  local page = read(number)
  page.node = node % WRAP
  write(number, page)
end

-- Moves the next few pages over the gap.
local function move_pages(details, last)
  local stop, times, costs = min(gap_stop + SWEEP_PAGES, next_page), {}, {}
  -- The page before the gap may have room for more.
  if gap_start - 1 > max(first, format_1_pages) then
    gap_start = gap_start - 1
    decode(read(gap_start), -1, times, costs)
  end
  for number = gap_stop, stop - 1 do decode(read(number), -1, times, costs) end
  local later = units_after(stop - 1) + sum_of(costs)
  times, costs = merge(times, costs, later, details, last)

  for from = 1, #times, PAGE_ENTRIES do
    local page = encode(times, costs, from, min(from + PAGE_ENTRIES - 1, #times), times[from])
    local old = read(gap_start)
    later = later - units_from(page, page.start)
    -- The Fenwick nodes do not move with the entries, so the mark compensates for them.
    page.mark, page.node = (sealed - refunded_after(gap_start) - later) % WRAP, old.node
    local has_same_entries = page.base == old.base and page.text == old.text:sub(1, old.stop - 1)
    if not has_same_entries or page.mark ~= old.mark then write(gap_start, page) end
    gap_start = gap_start + 1
  end
  gap_stop = stop
end

-- Drops the pages from `stop` on, and takes their refunds out of the tree.
local function cut_off(stop)
  if last_refunded >= stop then
    local lost = refunded_after(stop - 1)
    for _, number in ipairs(nodes_over(stop - 1)) do
      set_node(number, refunded_after(number - 1) - lost)
    end
    sealed, refunded, last_refunded = (sealed - lost) % WRAP, (refunded - lost) % WRAP, stop - 1
  end
  call('LTRIM', open_key, '0', place(stop))
  next_page, gap_stop, long.work = stop, stop, long.work + (next_page - stop) / 128
end

-- Starts a sweep once `slack` says that it could save a fifth of the log, or goes on with one.
local function sweep(details, last)
  if gap_start == 0 then
    if 5 * slack < (next_page - first) * PAGE_ENTRIES then return end
    slack, gap_start = 0, max(first, format_1_pages) + 1
    gap_stop = gap_start
  end
  if gap_stop < next_page then move_pages(details, last) end
  if gap_stop < next_page then return end
  if gap_start < next_page then cut_off(max(gap_start, next_page - MOST_DROPPED)) end
  if gap_start == next_page then gap_start, gap_stop = 0, 0 end
end

