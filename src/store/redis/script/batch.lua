-- Runs the calls. call.rs writes them, and reply.rs reads the reply.

local RESET, BEGIN, COMMIT = 6, 8, 9
-- About a millisecond. The client sends the calls that are left again, so others get a turn.
local MOST_WORK = 300

-- `apply` for a key whose value MGET did not give: it is not a string (`false`), or this run may
-- have changed it (`nil`).
local function find_and_apply(key, value, paged_until, kind, cost, details, last)
  if value == nil then
    if long then value, paged_until = long.reopen(key) end
    value = value or call('MGET', key)[1]
  end
  banned_until = 0
  local list_end = not value and call('LINDEX', key, '-1')
  if list_end then
    value, paged_until = (long or define_long()).open(key, list_end, details)
  elseif not value then
    if kind == REFUND then return end
    -- A random generation tells this log from an earlier one. It is odd, since even means a reset.
    local generation = seed % 2 ^ 31 * 2 + 1
    -- Where even the shortest window counts in slots, the next admission will need totals.
    local total = kind ~= BAN and (cost > 1 or args[details + 6] > 0) and '\0\0\0' or ''
    value = header(4 + #total, 4, args[details + 1], 0, generation, args[details], reading) .. total
  end
  return apply(key, value, paged_until, kind, cost, details, last)
end

-- Bans, texts and errors are rare, so they are sent apart from the numbers, as pairs of the
-- answer's index and the value.
local extra_replies
local function report(place, other)
  extra_replies = extra_replies or { '' }
  extra_replies[#extra_replies + 1] = place
  extra_replies[#extra_replies + 1] = other
end

local step, details, last, calls, has_failed = FIRST_STEP, 0, 0, 0, false
numbers_len = 0
while step < #args do
  local kind, cost, size = args[step], args[step + 3], args[step + 4]
  if size > 0 and kind < SHARED then details, last = step + 5, step + 4 + size end
  if kind >= SHARED then
    (more or define_more()).start(step)
  elseif kind == BEGIN then
    -- The steps up to COMMIT are one call, which runs whole or is deferred whole.
    group = not (long and long.work > MOST_WORK) and { fits = cost == 1 }
  elseif kind == COMMIT then
    local writes = group and group.fits and group or {}
    group = nil
    for _, write in ipairs(writes) do
      local ok, problem
      if write[1] == RECORD then
        ok, problem = pcall(find_and_apply, write[2], nil, nil, RECORD, spread(write, 3))
      else
        ok, problem = pcall(call, spread(write))
      end
      if not ok then
        report(calls - 1, (long or define_long()).pages().explain(write[2], problem))
        break
      end
    end
  end
  for index = args[step + 1], args[step + 2] do
    local value, ok, other = values[index], true, nil
    values[index] = nil
    if value == true then
      -- A fast path has answered it.
    elseif long and long.work > MOST_WORK and not group then
      other = { err = 'DEFERRED the run is over' }
    elseif kind <= REFUND then
      ok, other =
        pcall(value and apply or find_and_apply, KEYS[index], value, nil, kind, cost, details, last)
    elseif kind == RESET then
      ok, other = pcall((long or define_long()).pages().reset, KEYS[index], cost, seed + calls)
    else
      local info = redis.pcall('INFO', 'memory')
      other = type(info) == 'string' and info:match('maxmemory_policy:(%S+)') or ''
    end
    if not ok then
      other = (long or define_long()).pages().explain(KEYS[index], other)
      if group then group.fits = false end
    end
    if other then report(calls, other) end
    if kind <= RECORD then
      local len = numbers_len + 2 * (last - details) / 3
      has_failed = other and type(other) == 'table'
      for at = numbers_len + 1, has_failed and len or 0 do numbers[at] = 0 end
      numbers_len = len
    end
    calls = calls + 1
  end
  local runs_again = take_more and kind == CHECK and more.finish(step, has_failed)
  if not runs_again then step = step + 5 + size end
end

local reply = pack(('<d'):rep(numbers_len), spread(numbers, 1, numbers_len))
if not extra_replies then return reply end
extra_replies[1] = reply
return extra_replies
