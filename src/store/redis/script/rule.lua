-- The rule, step for step as in src/log.

local now

-- The first index from `low` up to `high` where `reached(index, goal)` holds, or `high`.
local function bisect(low, high, reached, goal)
  while low < high do
    local middle = (low + high - (low + high) % 2) / 2
    if reached(middle, goal) then high = middle else low = middle + 1 end
  end
  return low
end

-- Bisects from `low` to the end, after growing steps, because the answer is usually near `low`.
local function search(low, reached, goal)
  local start, high = low, low
  while high < count and not reached(high, goal) do
    low = high + 1
    high = min(count, low + floor((high - start) / 2))
  end
  return bisect(low, high, reached, goal)
end

local function is_from(index, time)
  return time_of(index) >= time
end

-- The first index at or after `time`, looked for from the end of the log that is nearer to it.
local function first_from(time)
  if time > latest then return count end
  if time - oldest < latest - time then return search(first, is_from, time) end
  local low, high = count - 1, count
  while low > first and time_of(low) >= time do low, high = 2 * low - count, low end
  return bisect(low > first and low + 1 or first, high, is_from, time)
end

local function leaves_at_most(index, units)
  return units_from(index + 1) <= units
end

local function slot_end(window, time)
  if window.slot == 0 then return time end
  return time + -time % window.slot
end

local function counts_from(window)
  local edge = now - window.length
  if window.slot == 0 then return edge + 1 end
  return edge - edge % window.slot + 1
end

local function expire()
  if count > 0 and oldest <= now - keep then
    local live = first_from(now - keep + 1)
    holds_from = time_of(live - 1) + 1
    first, oldest = live, live < count and time_of(live) or now
  end
  if first == count then skip, first, plain, count, oldest, holds_from = 0, 0, 0, 0, now, now end
end

-- Has the log keep `reach` of history. Returns whether that changed the header.
local function keep_for(reach)
  local old_keep, old_reach = keep, shorter_reach
  if reach >= keep or count == 0 then
    keep, shorter_reach = reach, 0
  else
    if shorter_reach == 0 then shorter_since = now end
    shorter_reach = max(shorter_reach, reach)
    if now - shorter_since >= keep then
      keep, shorter_since = shorter_reach, now
      shorter_reach = reach < keep and reach or 0
      return true
    end
  end
  return keep ~= old_keep or shorter_reach ~= old_reach
end

-- Whether `cost` fits, the units that count, and the wait.
local function tally(window, cost)
  local awaited, time, limit = first, oldest, window.limit
  if oldest <= now - window.length then awaited = first_from(counts_from(window)) end
  local used = units_from(awaited)
  local fits = limit > 0 and used + cost <= limit
  -- If one unit is all that is missing, the first entry to leave makes the room.
  if used + cost > limit + 1 then awaited = search(awaited, leaves_at_most, limit - cost) end
  if awaited > first then time = awaited < count and time_of(awaited) or now end
  return fits, used, slot_end(window, time) + window.length - now
end

-- Appends an entry, and returns its bytes.
local function push(cost)
  count = count + 1
  if cost == 1 and plain == count - 1 then
    plain = count
    return pack('>I7', now)
  end
  total = (total + cost) % WRAP
  return costed_entry(now, cost)
end

-- The entries with costs from `index` on, with their running totals lowered by `units`.
local function lowered(index, units)
  local text, parts = bytes(offset(index), offset(count)), {}
  for at = 0, #text - 1, MOST_VALUES * FIELD_BYTES do
    local length = min(MOST_VALUES, (#text - at) / FIELD_BYTES)
    local layout = '>' .. ('I7'):rep(length)
    local fields = { unpack(layout, text, at + 1) }
    for position = 2, length, 2 do fields[position] = (fields[position] - units) % WRAP end
    parts[#parts + 1] = pack(layout, spread(fields, 1, length))
  end
  return table.concat(parts)
end

-- Takes `cost` units off the entries from `index` on. Returns what `save` needs.
local function take(index, cost)
  local at = offset(index)
  if cost == 1 and index < plain then
    local later = bytes(at + FIELD_BYTES, offset(count))
    plain, count = plain - 1, count - 1
    return at, later
  end
  local kept, entry, units = {}, index, units_from(index)
  local taken, left = min(cost, units), max(units - cost, 0)
  while entry < count and (entry < plain or units_from(entry) > left) do
    local after = units_from(entry + 1)
    if after < left then
      kept[#kept + 1] = costed_entry(time_of(entry), left + taken)
      left = after
    end
    entry = entry + 1
  end
  local tail = table.concat(kept) .. lowered(entry, taken)
  total, plain, count = (total - taken) % WRAP, min(plain, index), index + #kept + count - entry
  return at, tail
end

