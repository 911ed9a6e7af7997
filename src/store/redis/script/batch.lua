-- Runs the calls. request.rs writes them, and answer.rs reads the reply.

local USAGE, REFUND, RESET = 2, 3, 4
-- About a millisecond. The client sends the calls that are left again, so others get a turn.
local MOST_WORK = 300

-- As `apply`, for a key that is not a string (`false`), or that this run may have changed (`nil`).
local function find_and_apply(key, value, paged_until, is_refund, cost, details, last)
  if value == nil then
    if long then value, paged_until = long.reopen(key) end
    value = value or call('MGET', key)[1]
  end
  local list_end = not value and call('LINDEX', key, '-1')
  if list_end then
    value, paged_until = (long or define_long()).open(key, list_end, details)
  elseif not value then
    if is_refund then return end
    -- A new log must not pass for the one before it. Only a reset makes an even generation.
    local generation, total = seed % 2 ^ 31 * 2 + 1, cost and cost > 1 and '\0\0\0' or ''
    value = header(4 + #total, 4, args[details + 1], 0, generation, args[details], reading) .. total
  end
  return apply(key, value, paged_until, is_refund, cost, details, last)
end

-- Whatever is not numbers goes back in pairs: a call's place in the run, and its text or error.
local others, calls = nil, 0
local step, details, last = FIRST_STEP, 0, 0
numbers_len = 0
while step < #args do
  local kind, cost, size = args[step], args[step + 3], args[step + 4]
  if size > 0 then details, last = step + 5, step + 4 + size end
  for index = args[step + 1], args[step + 2] do
    local value, ok, other = values[index], true, nil
    values[index] = nil
    if value == true then
      -- plain.lua has answered it.
    elseif long and long.work > MOST_WORK then
      other = { err = 'DEFERRED the run is over' }
    elseif kind <= REFUND then
      ok, other = pcall(value and apply or find_and_apply,
        KEYS[index], value, nil, kind == REFUND, kind ~= USAGE and cost, details, last)
    elseif kind == RESET then
      ok, other = pcall((long or define_long()).pages().reset, KEYS[index], cost, seed + calls)
    else
      local info = redis.pcall('INFO', 'memory')
      other = type(info) == 'string' and info:match('maxmemory_policy:(%S+)') or ''
    end
    if not ok then other = (long or define_long()).pages().explain(KEYS[index], other) end
    if other then
      others = others or { '' }
      others[#others + 1] = calls
      others[#others + 1] = other
    end
    if kind <= USAGE then
      local len = numbers_len + 2 * (last - details + 1) / 3
      for at = numbers_len + 1, other and len or 0 do numbers[at] = 0 end
      numbers_len = len
    end
    calls = calls + 1
  end
  step = step + 5 + size
end

local reply = pack(('<d'):rep(numbers_len), spread(numbers, 1, numbers_len))
if not others then return reply end
others[1] = reply
return others
