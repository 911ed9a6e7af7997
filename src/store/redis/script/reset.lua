-- Replaces a log, or anything else under its key, with an empty one of an even generation. That
-- tells replicas a reset from an eviction, so it lasts as long as they may remember the old log:
-- for what was left of its TTL or, if it is gone, for `request.time` milliseconds.
local function reset(key, request, generation)
  local left = call('PTTL', key)
  local ttl = format('%d', left > 0 and left or request.time)
  -- Scripts don't roll back, so a user who may not set a TTL must fail before there is a key.
  call('PEXPIRE', key, ttl)
  call('DEL', key)
  local sum = checksum(generation, 0, 0, reading, reading, 0, reading, 0)
  call('RPUSH', key, pack(HEADER, MAGIC, generation, 0, 0, reading, reading, 0, reading, sum, 0))
  call('PEXPIRE', key, ttl)
  return ''
end

