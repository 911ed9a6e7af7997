-- The usual case, and the whole rule in small: one exact window, in which each entry costs 1.
-- `last` is the log's last element. For any other case this writes nothing and returns nothing.

local HEADER_ENTRIES_TIME = HEADER .. 'c0I7'

local function start_plain(key, keep, generation)
  local sum = checksum(generation, 0, 1, reading, reading, keep, reading, 0)
  -- Scripts don't roll back, so a user who may not set a TTL must fail before there is a key.
  renew_ttl(key, reading, keep)
  call('RPUSH', key, pack(HEADER_ENTRIES_TIME, MAGIC, generation, 0, 1, reading, reading, keep,
    reading, sum, 0, '', reading))
  renew_ttl(key, reading, keep)
  return pack('>ddddd', 0, reading, generation, 0, keep)
end

local function check_plain(key, last, request)
  local magic, generation, skip, count, oldest, latest, keep, holds_from, sum, extra_bytes =
    unpack(HEADER, last)
  local fields = skip + count
  local newest = fields % PAGE_FIELDS
  if keep ~= request.reach or extra_bytes > 0 or magic ~= MAGIC or count == 0
    or sum ~= checksum(generation, skip, count, oldest, latest, keep, holds_from, 0)
    or #last ~= HEADER_BYTES + newest * FIELD_BYTES then
    return
  end

  local now = reading > latest and reading or latest
  if oldest <= now - keep then
    local page = fields < PAGE_FIELDS and sub(last, HEADER_BYTES + 1)
      or call('LINDEX', key, PLACES[(fields - newest) / PAGE_FIELDS]) or ''
    repeat
      skip, count, holds_from = skip + 1, count - 1, oldest + 1
      if (skip + 1) * FIELD_BYTES > #page then return end
      oldest = unpack('>I7', page, skip * FIELD_BYTES + 1)
      if oldest > latest or oldest + 1 < holds_from then return end
    until oldest > now - keep
  end
  local room, wait = request.plain_limit - count, oldest + keep - reading
  if room < 0 then return end
  if room == 0 then return pack('>ddddd', 1, now, generation, count, wait) end

  if not ttl_covers(latest, now, keep) then renew_ttl(key, now, keep) end
  sum = checksum(generation, skip, count + 1, oldest, now, keep, holds_from, 0)
  last = pack(HEADER_ENTRIES_TIME, MAGIC, generation, skip, count + 1, oldest, now, keep,
    holds_from, sum, 0, sub(last, HEADER_BYTES + 1), now)
  if newest + 1 < PAGE_FIELDS then
    call('LSET', key, '-1', last)
  else
    call('LSET', key, '-1', sub(last, HEADER_BYTES + 1))
    call('RPUSH', key, sub(last, 1, HEADER_BYTES))
  end
  return pack('>ddddd', 0, now, generation, count, wait)
end

