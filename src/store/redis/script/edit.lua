-- Rewrites a short log or a long one's head, and turns either kind of log into the other.

-- The extras of a log whose quota has become shorter.
local SHORTER = '<I7I7B'
-- A log with this few pages is quicker as a string. The margin keeps it from changing to and fro.
local FEW_PAGES = 4

editor = {}

-- The log that is being edited. Its entries are `newest`, after the pages if it `is_long`.
local key, newest, is_long, now
local generation, keep, exact_bits, may_merge, shorter_since, shorter_keep, shorter_bits, notes

function editor.open(log_key, value, start, stop, has_pages, time)
  local _, width, time_bytes, plan, extra_bytes, base
  _, width, time_bytes, plan, extra_bytes, generation, keep, base = unpack(HEADER, value)
  key, is_long, now = log_key, has_pages, time
  newest = { text = value, start = start, stop = stop, width = width, time_bytes = time_bytes,
    base = base }
  exact_bits, may_merge = plan % MAY_MERGE, plan >= MAY_MERGE
  shorter_since, shorter_keep, shorter_bits, notes = 0, 0, 0, ''
  if extra_bytes > 0 then
    shorter_since, shorter_keep, shorter_bits = unpack(SHORTER, value, HEADER_BYTES + 1)
    notes = value:sub(HEADER_BYTES + SHORTER_BYTES + 1, HEADER_BYTES + extra_bytes)
  end
  return editor
end

-- Appends the newest entries after `edge`. The log holds nothing before its `base` from then on.
local function live_entries(times, costs, edge)
  decode(newest, edge, times, costs)
  newest.base = max(newest.base, edge + 1)
  return times, costs
end

local function header_for(page)
  local extras = ''
  if shorter_keep > 0 or notes ~= '' then
    extras = pack(SHORTER, shorter_since, shorter_keep, shorter_bits) .. notes
  end
  local plan = exact_bits + (may_merge and MAY_MERGE or 0)
  return header(page.width, page.time_bytes, plan, #extras, generation, keep, page.base) .. extras
end

-- Stores the entries from `from` on as the short log or the head, and returns that.
local function save(times, costs, from)
  local page = encode(times, costs, from, #times, newest.base, now)
  local value = header_for(page) .. page.text
  if is_long then
    call('PEXPIRE', key, ttl(now + keep))
    long.save(value, call)
  else
    value = value .. free_space(page.width, #times)
    call('SET', key, value, 'PX', ttl(now + keep))
  end
  return value
end

-- Makes the log a short one, and returns all of its entries.
local function gather()
  local times, costs, edge = {}, {}, max(oldest - 1, now - keep)
  for number = first, units > 0 and next_page - 1 or 0 do
    if number < gap_start or number >= gap_stop then decode(read(number), edge, times, costs) end
  end
  live_entries(times, costs, now - keep)
  if expired + next_page - first > MOST_DROPPED then pages.clear(key) end
  open_key, is_long = nil, false
  return times, costs
end

function editor.shorten()
  local times, costs = gather()
  return save(times, costs, 1)
end

local function forget_ban()
  if banned_until > 0 then notes, banned_until = notes:sub(BAN_BYTES + 1), 0 end
end

-- Bans the log for `length`, unless it is banned for longer.
function editor.ban(length)
  if now + length <= banned_until then return end
  forget_ban()
  banned_until, notes = now + length, pack('<BI7', BAN_TAG, now + length) .. notes
  local times, costs = live_entries({}, {}, now - max(keep, 1))
  save(times, costs, 1)
end

local function open_with_no_pages()
  open_key, cache, is_long, is_rest_unpacked, rest = key, {}, true, true, nil
  units, sealed, refunded, first, next_page, expired, last_refunded = 0, 0, 0, 1, 1, 0, 0
  slack, gap_start, gap_stop, format_1_pages = 0, 0, 0, 0
end

-- Adds a page, which takes the head's place in the list.
local function seal(page)
  local sum = units_from(page, page.start)
  if units == 0 then oldest, oldest_at = time_at(page, page.start), page.start end
  paged_until, units, sealed, rest = latest_in(page), units + sum, (sealed + sum) % WRAP, nil
  page.mark, page.node = sealed, 0
  -- Redis packs elements into blocks by their size when pushed, so this has that of a full head.
  call('RPUSH', key, ('\0'):rep(HEADER_BYTES + page.stop + STATE_BYTES))
  next_page = next_page + 1
  write(next_page - 1, page)
end

local function save_as_list(times, costs)
  call('UNLINK', key)
  call('RPUSH', key, '')
  open_with_no_pages()
  local from = 1
  while #times - from >= PAGE_ENTRIES do
    seal(encode(times, costs, from, from + PAGE_ENTRIES - 1, times[from]))
    from = from + PAGE_ENTRIES
  end
  save(times, costs, from)
end

-- Stores a short log as a long one. No command turns a string into a list, so the string is removed
-- first, and is put back if anything fails.
local function lengthen(times, costs)
  -- This changes nothing, but fails for a user who could not put it back.
  call('SET', key, '', 'NX')
  local ok, problem = pcall(save_as_list, times, costs)
  if ok then return end
  call('SET', key, newest.text, 'PX', ttl(now + keep))
  error(problem, 0)
end

