-- Counter mode: entries that no window can tell apart are merged into the latest of them.

local function shares_slot(windows, time)
  for _, window in ipairs(windows) do
    if window.slot == 0 or slot_end(window, time) ~= slot_end(window, now) then return false end
  end
  return true
end

-- The latest time that every window treats like `time`, from now on.
local function last_alike(windows, time)
  local last = slot_end(windows[#windows], time)
  for index = 1, #windows - 1 do
    last = min(last, max(slot_end(windows[index], time), counts_from(windows[index]) - 1))
  end
  return last
end

-- Rebuilds the log with the entries before `old` merged, and returns the bytes of them all.
local function merge(windows, old)
  local merged, start = {}, first
  while start < max(old, plain) do
    local stop = start + 1
    if start < old then
      stop = min(old, search(stop, is_from, last_alike(windows, time_of(start)) + 1))
    end
    merged[#merged + 1] = costed_entry(time_of(stop - 1), units_from(start))
    start = stop
  end
  local entries = table.concat(merged) .. bytes(offset(start), offset(count))
  skip, first, plain, count = 0, 0, 0, #merged + count - start
  return entries
end

-- Records an admission under a quota whose longest window counts in slots.
local function record_in_slot(windows, cost)
  if count > first and shares_slot(windows, time_of(count - 1)) then
    local at, entry = offset(count - 1), costed_entry(now, units_from(count - 1))
    plain, total = min(plain, count - 1), (total + cost) % WRAP
    return at, entry
  end

  local old, needed = count, floor(keep / windows[#windows].slot) + 2
  for index = 1, #windows - 1 do
    local window = windows[index]
    if window.slot == 0 then
      old = min(old, first_from(counts_from(window)))
    else
      needed = needed + floor(window.length / window.slot) + 2
    end
  end
  needed = needed + count - old
  if count - first < needed + floor(needed / 4) then return offset(count), push(cost) end
  local entries = merge(windows, old)
  return 0, entries .. push(cost)
end

