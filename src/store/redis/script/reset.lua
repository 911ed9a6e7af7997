-- The calls that work on any value, however damaged.

-- Whether a key can be made again once it is removed. While its hash slot migrates, the node rejects
-- every command on a missing key, even one that this script has just removed. So this asks about
-- another missing key of that hash slot.
function pages.can_remake(key)
  local has_hash_tag = key:find('^[^{]*{[^}]+}')
  local reply = redis.pcall('PTTL', has_hash_tag and key .. '~' or key .. '{' .. key .. '}')
  return type(reply) ~= 'table' or not (reply.err:find('non local') or reply.err:find('same slot'))
end

-- Comes before a SET over a key that exists. SET would free a long log at once, and UNLINK does that
-- in the background.
function pages.clear(key)
  if not pages.can_remake(key) then return end
  -- This changes nothing, but fails for a user who may not SET.
  call('SET', key, '', 'NX')
  call('UNLINK', key)
end

-- Replaces whatever the key holds with an empty log of an even generation. That tells replicas a
-- reset from an eviction, so it lasts as long as they may remember the old log: for what was left
-- of its TTL or, if it is gone, for `millis`, which may be 0.
function pages.reset(key, millis, random)
  local left = call('PTTL', key)
  open_key = nil
  if left <= 0 and millis == 0 then
    call('UNLINK', key)
    return
  end
  if left ~= -2 then pages.clear(key) end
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

