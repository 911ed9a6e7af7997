-- Records an admission that needs more than free space: wider fields, a merge or a new page.

function editor.record(cost, shares_slot, details, last)
  local is_counter, times, costs = args[last] > 0, {}, {}
  if not is_long or shares_slot or newest.stop - newest.start < PAGE_ENTRIES * newest.width then
    live_entries(times, costs, now - keep)
  elseif next_page - first <= FEW_PAGES then
    times, costs = gather()
  else
    local total_bytes = newest.width - newest.time_bytes
    local text = newest.text:sub(newest.start - total_bytes, newest.stop - 1)
    rehearse()
    seal(page_of(text, newest.width, newest.time_bytes, newest.base))
    if is_counter or shorter_keep > 0 then slack = slack + PAGE_ENTRIES end
    sweep(details, last)
    newest.base = max(newest.base, now - keep + 1)
  end
  local at = shares_slot and #times or #times + 1
  -- Settlements can take a slot past every limit, and its totals must stay exact.
  times[at], costs[at] = now, min((costs[at] or 0) + cost, MOST_MERGED)

  if is_counter and not is_long then
    times, costs = merge(times, costs, sum_of(costs), details, last)
  end
  if not is_long and #times > SHORT_LOG and pages.can_remake(key) then
    lengthen(times, costs)
  else
    save(times, costs, 1)
  end
end

