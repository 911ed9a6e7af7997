-- The calls that work on any value, however damaged.

-- Replaces whatever the key holds with an empty log of an even generation. That tells replicas a
-- reset from an eviction, so it lasts as long as they may remember the old log: for what was left
-- of its TTL or, if it is gone, for `millis`, which may be 0.
function pages.reset(key, millis, random)
  local left = call('PTTL', key)
  open_key = nil
  -- Unlike SET, this frees a long log in the background.
  call('UNLINK', key)
  if left <= 0 and millis == 0 then return end
  local empty = header(4, 4, 0, 0, random % (2 ^ 31 - 1) * 2 + 2, 0, reading)
  call('SET', key, empty, 'PX', ('%d'):format(left > 0 and left or millis))
end

-- The error for a call that failed with `problem`.
function pages.explain(key, problem)
  open_key = nil
  local value = redis.pcall('MGET', key)[1] or redis.pcall('LINDEX', key, '-1')
  local format = type(value) == 'string' and value:match('^sw([3-9])')
  if format then return { err = 'LATER ' .. format } end
  return { err = 'KEY ' .. (type(problem) == 'table' and problem.err or problem) }
end

