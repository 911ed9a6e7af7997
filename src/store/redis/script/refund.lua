-- Takes an admission back.

-- Takes up to `cost` units off the entries of `page` from `at` on. Returns what is left of those
-- entries, and the units taken.
local function take(page, at, cost)
  local text, width, total_bytes = page.text, page.width, page.width - page.time_bytes
  local taken = min(cost, units_from(page, at))
  if total_bytes == 0 then return text:sub(at + taken * width, page.stop - 1), taken end
  local fields, left = UINT[page.time_bytes] .. UINT[total_bytes], {}
  local before = unpack(UINT[total_bytes], text, at - total_bytes)
  for position = at, page.stop - 1, width do
    local time, total = unpack(fields, text, position)
    if total - taken > before then left[#left + 1] = pack(fields, time, total - taken) end
  end
  long.work = long.work + #left / 8
  return table.concat(left), taken
end

local function take_from_page(number, at, cost)
  rehearse()
  local page = read(number)
  local left, taken = take(page, at, cost)
  slack = slack + (page.stop - at - #left) / page.width
  if at + #left == page.start then page.base = time_at(page, at) end
  page.text, page.stop = page.text:sub(1, at - 1) .. left, at + #left
  write(number, page)
  for _, over in ipairs(nodes_over(number)) do set_node(over, read(over).node + taken) end
  if number > first then refunded = (refunded + taken) % WRAP end
  units, last_refunded, rest = units - taken, max(last_refunded, number), nil
  -- The oldest entry may have gone.
  if number == first then advance(oldest - 1) end
  return taken
end

-- The position of the admission at `time` in `page`. A failover can lose an entry, so a later one
-- is accepted in its place only if the log merges entries.
local function position_of(time, page)
  local at = after(page, time - 1)
  return at < page.stop and (may_merge or time_at(page, at) == time) and at
end

function editor.refund(cost, details)
  local time = args[details]
  if args[details + 1] ~= generation or time < newest.base or time <= now - keep then return end
  if is_long and time < oldest then
    if not may_merge then return end
    time = oldest
  end

  -- Entries of one time are interchangeable, so the units may be spread over several pages.
  while is_long and cost > 0 and units > 0 and time <= paged_until do
    local number = page_after(time - 1)
    if number and number <= format_1_pages then number = next_in_use(format_1_pages) end
    local at = number and position_of(time, read(number))
    if not at then break end
    cost = cost - take_from_page(number, at, cost)
  end

  local value, at = newest.text, cost > 0 and position_of(time, newest)
  local left = at and take(newest, at, cost)
  local has_state_changed = rest == nil
  if is_long and (at or has_state_changed) then
    long.save(at and value:sub(1, at - 1) .. left or value, call)
  elseif at then
    call('SETRANGE', key, at - 1, left .. ('\255'):rep(newest.stop - at - #left))
  end
end

