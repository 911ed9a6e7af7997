-- Any check, usage or refund, on any log.

local function check(request)
  local windows, cost = request.windows, request.cost
  local header_changed = (keep ~= request.reach or shorter_reach > 0) and keep_for(request.reach)
  local admitted, tallies = true, ''
  for index = 1, #windows do
    local fits, used, wait = tally(windows[index], cost)
    admitted, tallies = admitted and fits, tallies .. pack('>dd', used, wait + now - reading)
  end

  if admitted and cost > 0 then
    if windows[#windows].slot == 0 then
      save(now, offset(count), push(cost))
    else
      save(now, record_in_slot(windows, cost))
    end
  elseif header_changed and count > 0 then
    save(now, offset(count), '')
  end
  return pack('>dddc0', admitted and 0 or 1, now, generation, tallies)
end

local function usage(request)
  local reply = pack('>ddd', 0, now, generation)
  for _, window in ipairs(request.windows) do
    reply = reply .. pack('>dd', units_from(first_from(counts_from(window))), 0)
  end
  return reply
end

local function refund(request)
  local index = first_from(request.time)
  -- A failover can lose the entry. Only one with a cost can have had it merged into a later time.
  if request.generation == generation and request.time >= holds_from and index < count
    and (index >= plain or time_of(index) == request.time) then
    save(now, take(index, request.cost))
  end
  return ''
end

return function(name, last, request, new_generation)
  open(name, last, new_generation)
  now = reading > latest and reading or latest
  expire()
  if request.kind == CHECK then return check(request) end
  if request.kind == USAGE then return usage(request) end
  if request.kind == REFUND then return refund(request) end
end
