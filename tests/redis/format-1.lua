#!lua
-- The line above makes Redis refuse the whole script on a replica or at maxmemory.
--
-- A log is a list: full pages of entries, then a last element with the header and the newest
-- entries. docs/redis-format.md has the layout. Times are microseconds.

local spread = unpack -- Lua's own, which turns a table into arguments
local call, pack, unpack, format = redis.call, struct.pack, struct.unpack, string.format
local sub, min, max, floor = string.sub, math.min, math.max, math.floor

local MAGIC, HEADER, HEADER_BYTES = 'sw1', '>c3I4BI4I7I7I7I7I2B', 43
-- Lua hashes every byte that it is handed, so pages are small.
local FIELD_BYTES, PAGE_FIELDS, PAGE_BYTES = 7, 16, 112

local CHECK, USAGE, REFUND, RESET = 1, 2, 3, 4

-- Every call in a batch runs at this one reading of the clock.
local reading, seed, ttl_margin = unpack('>ddd', ARGV[1])
local is_redis_clock = reading < 0
if is_redis_clock then
  local time = call('TIME')
  reading = time[1] * 1000000 + time[2]
end

-- The list index of the element that is this far before the last. Formatting one is slow.
local PLACES = setmetatable({}, { __index = function(places, back)
  places[back] = format('%d', -1 - back)
  return places[back]
end })

local function checksum(generation, skip, count, oldest, latest, keep, holds_from, extras)
  return (generation + 3 * skip + 5 * count + latest - oldest + holds_from + keep + extras) % 65521
end

-- A TTL runs one step longer than it must, so that a busy key renews it only once a step.
local function ttl_step(keep)
  return keep < 16000000 and (keep - keep % 16) / 16 + 1 or 1000000
end

local ttl_micros, ttl_text

-- Covers an entry at `latest`, even if the clock has stepped back since.
local function renew_ttl(key, latest, keep)
  local micros = latest + keep + ttl_step(keep) - reading
  if micros ~= ttl_micros then
    ttl_micros, ttl_text = micros, format('%d', max(math.ceil(micros / 1000), 0) + ttl_margin)
  end
  call('PEXPIRE', key, ttl_text)
end

-- Whether a TTL that was set for `latest` also covers `now`.
local function ttl_covers(latest, now, keep)
  return is_redis_clock and now - now % ttl_step(keep) <= latest
end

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

local function define_whole_rule()
-- Reads and writes any log. The open one lives in locals, because a table for each key would cost
-- more than the decision.

-- What follows the header only in a log with costs, or after a change of quota.
local EXTRAS, EXTRA_BYTES = '>I4I7I7I7', 25
local LAST_ELEMENT = HEADER .. 'c0c0'
-- Running totals wrap here, well inside what a double holds exactly.
local WRAP = 2 ^ 52
-- Lua passes at most 8,000 values to a function.
local MOST_VALUES = 1024

-- `pages` counts the full ones. `newest` holds the entries after them, and is nil with no key.
local key, pages, newest, cached, cached_number
-- The entries start `skip` fields into the first page, and first..count-1 are live. Those below
-- `plain` cost 1 and hold only a time. `oldest` is the time of the entry at `first`.
local generation, skip, first, plain, count, oldest
local latest, keep, stored_keep, holds_from, total, shorter_since, shorter_reach

local function offset(index)
  if index <= plain then return (skip + index) * FIELD_BYTES end
  return (skip + 2 * index - plain) * FIELD_BYTES
end

local function header_checksum()
  local extras = (7 * (count - plain) + total + shorter_since + shorter_reach) % 65521
  return checksum(generation, skip, count, oldest, latest, keep, holds_from, extras)
end

local function open(name, last, new_generation)
  key, cached_number, first, total, shorter_since, shorter_reach = name, nil, 0, 0, 0, 0
  if not last then
    pages, newest, generation, skip, plain, count = 0, nil, new_generation, 0, 0, 0
    oldest, latest, keep, stored_keep, holds_from = 0, 0, 0, 0, 0
    return
  end
  local magic, sum, extra_bytes
  magic, generation, skip, count, oldest, latest, keep, holds_from, sum, extra_bytes =
    unpack(HEADER, last)
  local costed = 0
  if extra_bytes == EXTRA_BYTES and #last >= HEADER_BYTES + EXTRA_BYTES then
    costed, total, shorter_since, shorter_reach = unpack(EXTRAS, last, HEADER_BYTES + 1)
  end
  stored_keep, plain, newest = keep, count - costed, sub(last, HEADER_BYTES + extra_bytes + 1)
  pages = (offset(count) - #newest) / PAGE_BYTES
  if magic ~= MAGIC or sum ~= header_checksum() or pages % 1 > 0 or #newest >= PAGE_BYTES then
    error('DAMAGED')
  end
end

local function page(number)
  if number == pages then return newest end
  if number ~= cached_number then
    cached, cached_number = call('LINDEX', key, PLACES[pages - number]), number
    if not cached or #cached ~= PAGE_BYTES then error('DAMAGED') end
  end
  return cached
end

-- The bytes from `from` up to `to`, counted from the start of the first page.
local function bytes(from, to)
  if to <= from then return '' end
  local low, high = floor(from / PAGE_BYTES), floor((to - 1) / PAGE_BYTES)
  local text = page(high)
  if low < high then
    local parts = call('LRANGE', key, PLACES[pages - low], PLACES[pages - high + 1])
    parts[#parts + 1] = text
    text = table.concat(parts)
    if #text - #parts[#parts] ~= (high - low) * PAGE_BYTES then error('DAMAGED') end
  end
  return sub(text, from - low * PAGE_BYTES + 1, to - low * PAGE_BYTES)
end

local function field(at)
  local within = at % PAGE_BYTES
  return (unpack('>I7', page((at - within) / PAGE_BYTES), within + 1))
end

local function time_of(index)
  if index == first then return oldest end
  local time = field(offset(index))
  if time > latest or time < oldest then error('DAMAGED') end
  return time
end

-- The summed cost of the entries from `index` on.
local function units_from(index)
  if plain == count or index == count then return count - index end
  local costed = index > plain and index or plain
  return costed - index + (total - field(offset(costed) + FIELD_BYTES)) % WRAP
end

-- An entry with a cost: its time, and the running total before it.
local function costed_entry(time, units_from_here)
  return pack('>I7I7', time, (total - units_from_here) % WRAP)
end

local function last_element(entries)
  if plain == count then total = 0 end
  if shorter_reach == 0 then shorter_since = 0 end
  local extras = ''
  if plain < count or shorter_reach > 0 then
    extras = pack(EXTRAS, count - plain, total, shorter_since, shorter_reach)
  end
  return pack(LAST_ELEMENT, MAGIC, generation, skip, count, oldest, latest, keep, holds_from,
    header_checksum(), #extras, extras, entries)
end

-- Appends the elements that hold `text`, from its byte `from` on.
local function append(text, from)
  local elements = {}
  for at = from, #text, PAGE_BYTES do
    local entries = sub(text, at + 1, at + PAGE_BYTES)
    elements[#elements + 1] = #entries < PAGE_BYTES and last_element(entries) or entries
    if #elements == MOST_VALUES or #entries < PAGE_BYTES then
      call('RPUSH', key, spread(elements))
      elements = {}
    end
  end
end

-- Stores the header as of `now`, with `tail` in place of the entries from byte `at` on, and drops
-- the pages that have expired.
local function save(now, at, tail)
  local from, within = offset(first), at % PAGE_BYTES
  local first_page = (from - from % PAGE_BYTES) / PAGE_BYTES
  local changed_page = (at - within) / PAGE_BYTES
  local text = within > 0 and sub(page(changed_page), 1, within) .. tail or tail
  if from == at and tail ~= '' then oldest = unpack('>I7', tail) end
  if oldest > now then error('DAMAGED') end
  skip, count = from % PAGE_BYTES / FIELD_BYTES, count - first
  plain, first = plain > first and plain - first or 0, 0

  -- The TTL goes first: scripts don't roll back, and an entry must not outlast its key.
  if keep ~= stored_keep or not ttl_covers(latest, now, keep) then renew_ttl(key, now, keep) end
  latest = now
  if not newest then
    append(text, 0)
    return renew_ttl(key, now, keep)
  end
  if first_page > 0 or changed_page < pages then
    call('LTRIM', key, PLACES[pages - first_page], PLACES[pages - changed_page])
  end
  if #text < PAGE_BYTES then return call('LSET', key, '-1', last_element(text)) end
  call('LSET', key, '-1', sub(text, 1, PAGE_BYTES))
  append(text, PAGE_BYTES)
end

-- The rule, step for step as in store/memory/log.

local now

-- The first index from `low` up to `high` where `reached(index, goal)` holds, or `high`.
local function bisect(low, high, reached, goal)
  while low < high do
    local middle = (low + high - (low + high) % 2) / 2
    if reached(middle, goal) then high = middle else low = middle + 1 end
  end
  return low
end

-- Bisects from `low` to the end, after growing steps, because the answer is usually near `low`.
local function search(low, reached, goal)
  local start, high = low, low
  while high < count and not reached(high, goal) do
    low = high + 1
    high = min(count, low + floor((high - start) / 2))
  end
  return bisect(low, high, reached, goal)
end

local function is_from(index, time)
  return time_of(index) >= time
end

-- The first index at or after `time`, looked for from the end of the log that is nearer to it.
local function first_from(time)
  if time > latest then return count end
  if time - oldest < latest - time then return search(first, is_from, time) end
  local low, high = count - 1, count
  while low > first and time_of(low) >= time do low, high = 2 * low - count, low end
  return bisect(low > first and low + 1 or first, high, is_from, time)
end

local function leaves_at_most(index, units)
  return units_from(index + 1) <= units
end

local function slot_end(window, time)
  if window.slot == 0 then return time end
  return time + -time % window.slot
end

local function counts_from(window)
  local edge = now - window.length
  if window.slot == 0 then return edge + 1 end
  return edge - edge % window.slot + 1
end

local function expire()
  if count > 0 and oldest <= now - keep then
    local live = first_from(now - keep + 1)
    holds_from = time_of(live - 1) + 1
    first, oldest = live, live < count and time_of(live) or now
  end
  if first == count then skip, first, plain, count, oldest, holds_from = 0, 0, 0, 0, now, now end
end

-- Has the log keep `reach` of history. Returns whether that changed the header.
local function keep_for(reach)
  local old_keep, old_reach = keep, shorter_reach
  if reach >= keep or count == 0 then
    keep, shorter_reach = reach, 0
  else
    if shorter_reach == 0 then shorter_since = now end
    shorter_reach = max(shorter_reach, reach)
    if now - shorter_since >= keep then
      keep, shorter_since = shorter_reach, now
      shorter_reach = reach < keep and reach or 0
      return true
    end
  end
  return keep ~= old_keep or shorter_reach ~= old_reach
end

-- Whether `cost` fits, the units that count, and the wait.
local function tally(window, cost)
  local awaited, time, limit = first, oldest, window.limit
  if oldest <= now - window.length then awaited = first_from(counts_from(window)) end
  local used = units_from(awaited)
  local fits = limit > 0 and used + cost <= limit
  -- If one unit is all that is missing, the first entry to leave makes the room.
  if used + cost > limit + 1 then awaited = search(awaited, leaves_at_most, limit - cost) end
  if awaited > first then time = awaited < count and time_of(awaited) or now end
  return fits, used, slot_end(window, time) + window.length - now
end

-- Appends an entry, and returns its bytes.
local function push(cost)
  count = count + 1
  if cost == 1 and plain == count - 1 then
    plain = count
    return pack('>I7', now)
  end
  total = (total + cost) % WRAP
  return costed_entry(now, cost)
end

-- The entries with costs from `index` on, with their running totals lowered by `units`.
local function lowered(index, units)
  local text, parts = bytes(offset(index), offset(count)), {}
  for at = 0, #text - 1, MOST_VALUES * FIELD_BYTES do
    local length = min(MOST_VALUES, (#text - at) / FIELD_BYTES)
    local layout = '>' .. ('I7'):rep(length)
    local fields = { unpack(layout, text, at + 1) }
    for position = 2, length, 2 do fields[position] = (fields[position] - units) % WRAP end
    parts[#parts + 1] = pack(layout, spread(fields, 1, length))
  end
  return table.concat(parts)
end

-- Takes `cost` units off the entries from `index` on. Returns what `save` needs.
local function take(index, cost)
  local at = offset(index)
  if cost == 1 and index < plain then
    local later = bytes(at + FIELD_BYTES, offset(count))
    plain, count = plain - 1, count - 1
    return at, later
  end
  local kept, entry, units = {}, index, units_from(index)
  local taken, left = min(cost, units), max(units - cost, 0)
  while entry < count and (entry < plain or units_from(entry) > left) do
    local after = units_from(entry + 1)
    if after < left then
      kept[#kept + 1] = costed_entry(time_of(entry), left + taken)
      left = after
    end
    entry = entry + 1
  end
  local tail = table.concat(kept) .. lowered(entry, taken)
  total, plain, count = (total - taken) % WRAP, min(plain, index), index + #kept + count - entry
  return at, tail
end

-- Counter mode: entries that no window can tell apart are merged into the latest of them.

local function shares_slot(windows, time)
  for _, window in ipairs(windows) do
    if window.slot == 0 or slot_end(window, time) ~= slot_end(window, now) then return false end
  end
  return true
end

-- The latest time that every window treats like `time`, from now on.
local function last_alike(windows, time)
  local last = slot_end(windows[#windows], time)
  for index = 1, #windows - 1 do
    last = min(last, max(slot_end(windows[index], time), counts_from(windows[index]) - 1))
  end
  return last
end

-- Rebuilds the log with the entries before `old` merged, and returns the bytes of them all.
local function merge(windows, old)
  local merged, start = {}, first
  while start < max(old, plain) do
    local stop = start + 1
    if start < old then
      stop = min(old, search(stop, is_from, last_alike(windows, time_of(start)) + 1))
    end
    merged[#merged + 1] = costed_entry(time_of(stop - 1), units_from(start))
    start = stop
  end
  local entries = table.concat(merged) .. bytes(offset(start), offset(count))
  skip, first, plain, count = 0, 0, 0, #merged + count - start
  return entries
end

-- Records an admission under a quota whose longest window counts in slots.
local function record_in_slot(windows, cost)
  if count > first and shares_slot(windows, time_of(count - 1)) then
    local at, entry = offset(count - 1), costed_entry(now, units_from(count - 1))
    plain, total = min(plain, count - 1), (total + cost) % WRAP
    return at, entry
  end

  local old, needed = count, floor(keep / windows[#windows].slot) + 2
  for index = 1, #windows - 1 do
    local window = windows[index]
    if window.slot == 0 then
      old = min(old, first_from(counts_from(window)))
    else
      needed = needed + floor(window.length / window.slot) + 2
    end
  end
  needed = needed + count - old
  if count - first < needed + floor(needed / 4) then return offset(count), push(cost) end
  local entries = merge(windows, old)
  return 0, entries .. push(cost)
end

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
end
-- Runs one call for each key. script.rs is the other end.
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
  -- A log made after a reset must not pass for the one before it. 0 is kept for "no log".
  local generation = (seed + index) % (2 ^ 32 - 1) + 1
  if not last and request.plain_limit then return start_plain(key, request.reach, generation) end
  whole_rule = whole_rule or define_whole_rule()
  return whole_rule(key, last, request, generation)
end

local function run(index)
  local key, text = KEYS[index], ARGV[index + 1] or ARGV[2]
  local request = requests[text] or parse(text)
  if request.kind == RESET then
    call('DEL', key)
    return ''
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
