#!lua
-- Tries each command that the main script uses on a scratch key, and names those that fail.
-- ARGV[1] is '1' if the store reads Redis's clock.

local key, failed = KEYS[1], {}

local function try(command, ...)
  local reply = redis.pcall(command, ...)
  local is_error = type(reply) == 'table' and reply.err
  if is_error then failed[#failed + 1] = command end
  return not is_error
end

if ARGV[1] == '1' then try('TIME') end
try('PTTL', key)
try('PEXPIRE', key, '1000')
try('MGET', key)
try('LINDEX', key, '-1')
try('LTRIM', key, '0', '-1')
-- The key is made only if it can be removed again.
if try('UNLINK', key) then
  if try('RPUSH', key, '') then try('LSET', key, '-1', '') end
  redis.call('UNLINK', key)
  try('SET', key, 'x')
  try('SETRANGE', key, '0', 'x')
  redis.call('UNLINK', key)
end
return failed
