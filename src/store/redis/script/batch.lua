-- Runs one call for each key. mod.rs is the other end.
--
-- ARGV[1] is the time or -1 for Redis's own, a random number, and the TTL's margin in ms.
-- ARGV[1 + n] is the request for KEYS[n], or ARGV[2] is for them all. Requests and replies are
-- big-endian doubles.

local requests, whole_rule, sampled = {}, nil, seed % #KEYS + 1

local function parse(text)
  local kind, cost, time, generation, at = unpack('>dddd', text)
  local windows, reach = {}, 0
  while at <= #text do
    local limit, length, slot
    limit, length, slot, at = unpack('>ddd', text, at)
    windows[#windows + 1] = { limit = limit, length = length, slot = slot }
    reach = max(reach, length + slot)
  end
  local only = kind == CHECK and cost == 1 and #windows == 1 and windows[1]
  requests[text] = {
    kind = kind, cost = cost, time = time, generation = generation, windows = windows,
    reach = reach, plain_limit = only and only.slot == 0 and only.limit > 0 and only.limit,
  }
  return requests[text]
end

local function answer(key, last, request, index)
  local reply = last and request.plain_limit and check_plain(key, last, request)
  if reply then return reply end
  -- A new log must not pass for the one before it. Only a reset makes an even generation.
  local generation = (seed + index) % 2 ^ 31 * 2 + 1
  if not last and request.plain_limit then return start_plain(key, request.reach, generation) end
  whole_rule = whole_rule or define_whole_rule()
  return whole_rule(key, last, request, generation)
end

local function run(index)
  local key, text = KEYS[index], ARGV[index + 1] or ARGV[2]
  local request = requests[text] or parse(text)
  if request.kind == RESET then
    return reset(key, request, (seed + index) % (2 ^ 31 - 1) * 2 + 2)
  end
  if request.kind == EVICTION_POLICY then
    local info = redis.pcall('INFO', 'memory')
    return type(info) == 'string' and info:match('maxmemory_policy:(%S+)') or ''
  end
  local last = call('LINDEX', key, '-1')
  if last and #last < HEADER_BYTES then error('DAMAGED') end
  local reply = answer(key, last, request, index)
  -- Puts back a TTL that someone has removed. That is rare, so one key a batch is looked at.
  if index == sampled and last and request.kind == CHECK and call('PTTL', key) == -1 then
    local _, _, _, _, _, latest, keep = unpack(HEADER, last)
    renew_ttl(key, latest, keep)
  end
  return reply
end

local replies = {}
for index = 1, #KEYS do
  -- One bad value must not fail the other keys of its batch.
  local ok, reply = pcall(run, index)
  if not ok then reply = { err = 'KEY ' .. (type(reply) == 'table' and reply.err or reply) } end
  replies[index] = reply
end
return replies
