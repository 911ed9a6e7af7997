-- Runs one call for each key, all at one reading of the clock. script.rs is the other end.
--
-- ARGV[1] is the time or -1 for Redis's own, a random number, and the TTL's margin in ms.
-- ARGV[1 + n] is the request for KEYS[n]. Requests and replies are big-endian doubles.

local CHECK, USAGE, REFUND, RESET = 1, 2, 3, 4

local reading, seed, ttl_margin = unpack('>ddd', ARGV[1])
if reading < 0 then
  local time = call('TIME')
  reading = time[1] * 1000000 + time[2]
end

-- Most calls in a batch ask the same thing of different keys.
local requests = {}

local function parse(text)
  local request = { windows = {} }
  local at
  request.kind, request.cost, request.time, request.generation, at = unpack('>dddd', text)
  request.reach = 0
  while at <= #text do
    local window = {}
    window.limit, window.length, window.slot, at = unpack('>ddd', text, at)
    request.windows[#request.windows + 1] = window
    request.reach = max(request.reach, window.length + window.slot)
  end
  requests[text] = request
  return request
end

local ttl_micros, ttl_text

-- Long enough for an entry at `latest`, even if the clock has stepped back since.
local function ttl()
  local micros = latest + keep - reading
  if micros ~= ttl_micros then
    ttl_micros, ttl_text = micros, format('%d', max(math.ceil(micros / 1000), 0) + ttl_margin)
  end
  return ttl_text
end

local function commit(at, tail)
  latest = now
  save(at, tail, ttl())
end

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
      commit(offset(count), push(cost))
    else
      commit(record_in_slot(windows, cost))
    end
  elseif header_changed and count > 0 then
    commit(offset(count), '')
  elseif size > 0 then
    -- Writes nothing unless someone has removed the TTL.
    call('PEXPIRE', key, ttl(), 'NX')
  end
  return pack('>dddc0', admitted and 0 or 1, now, generation, tallies)
end

local function usage(request)
  local reply = pack('>ddd', 0, now, generation)
  for _, window in ipairs(request.windows) do
    reply = reply .. pack('>dd', units_from(search(first, is_from, counts_from(window))), 0)
  end
  return reply
end

local function refund(request)
  local index = search(first, is_from, request.time)
  -- A failover can lose the entry. Only one with a cost can have had it merged into a later time.
  if request.generation == generation and request.time >= holds_from and index < count
    and (index >= plain or time_of(index) == request.time) then
    commit(take(index, request.cost))
  end
  return ''
end

local function run(index)
  local request = requests[ARGV[index + 1]] or parse(ARGV[index + 1])
  if request.kind == RESET then
    call('DEL', KEYS[index])
    return ''
  end
  -- A log made after a reset must not pass for the one before it. 0 is kept for "no log".
  open(KEYS[index], (seed + index) % (2 ^ 32 - 1) + 1)
  now = reading > latest and reading or latest
  expire()
  if request.kind == CHECK then return check(request) end
  if request.kind == USAGE then return usage(request) end
  if request.kind == REFUND then return refund(request) end
end

local replies = {}
for index = 1, #KEYS do
  -- One bad value must not fail the other keys of its batch.
  local ok, reply = pcall(run, index)
  replies[index] = ok and reply or { err = 'KEY ' .. (type(reply) == 'table' and reply.err or reply) }
end
return replies
