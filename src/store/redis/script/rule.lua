-- The rule, as in src/log, and the usual way to record an admission: by writing into free space.
--
-- It is one long function because function calls and upvalues are much of a script's cost.

-- While a group is checked, the writes that will charge it, and whether it still `fits`.
local group
-- While a check may record more than its cost: given the room left, returns how much. See more.lua.
local take_more

local function defer(...)
  group[#group + 1] = { ... }
end

-- Runs a step of any `kind` up to REFUND. Returns how long a ban has to run, if there is one:
-- as a negative number if this step has started it.
-- `value` is a short log or, if there is a `paged_until`, what a long log has after that time.
-- `args[details..last]` is a refund's receipt, or else a quota: keep, plan, merge_at, the length of
-- a ban, and each window's limit, length and slot.
local function apply(key, value, paged_until, kind, cost, details, last)
  local magic, width, time_bytes, plan, extra_bytes, generation, keep, base, checksum =
    unpack(HEADER, value)
  local total_bytes, time_field, args = width - time_bytes, UINT[time_bytes], args
  local start = HEADER_BYTES + extra_bytes + total_bytes + 1
  local stop = value:find(FREE, start, true) or #value + 1
  local sum = magic + width + time_bytes + plan + extra_bytes + generation + keep + base
  if magic ~= MAGIC or sum % 65521 ~= checksum or (stop - start) % width ~= 0 then
    error('DAMAGED')
  end
  local latest = stop > start and base + unpack(time_field, value, stop - width)
    or paged_until or base
  local now = reading > latest and reading or latest

  local wanted_plan, may_be_outdated = args[details + 1], extra_bytes > 0
  banned_until = 0
  if extra_bytes >= SHORTER_BYTES + BAN_BYTES then
    local _, shorter_keep, _, tag, ban_end = unpack('<I7I7BBI7', value, HEADER_BYTES + 1)
    if tag == BAN_TAG then
      banned_until, may_be_outdated = ban_end, ban_end <= now or shorter_keep > 0
    end
  end
  if paged_until and not long.expire(now - keep) then
    value = edit(key, value, start, stop, paged_until, now).shorten()
    return apply(key, value, nil, kind, cost, details, last)
  elseif kind >= BAN then
    -- Fast path: a refund of a part of the newest entry changes only its total.
    if kind == REFUND and total_bytes > 0 and stop > start and not paged_until then
      local time, at, total_field = args[details], stop - total_bytes, UINT[total_bytes]
      local earlier = stop - width > start and unpack(time_field, value, stop - 2 * width) or -1
      local total = unpack(total_field, value, at) - cost
      if (time == latest or time < latest and plan >= MAY_MERGE) and time > base + earlier
        and time > now - keep and args[details + 1] == generation
        and total > unpack(total_field, value, at - width) then
        call('SETRANGE', key, offset_of(at), pack(total_field, total))
        return
      end
    end
    local editor = edit(key, value, start, stop, paged_until, now)
    return (kind == BAN and editor.ban or editor.refund)(cost, details)
  elseif (keep ~= args[details] or may_be_outdated or plan ~= wanted_plan
    and (plan < wanted_plan or plan % MAY_MERGE < wanted_plan % MAY_MERGE)) and kind ~= USAGE then
    local changed = edit(key, value, start, stop, paged_until, now).keep_for(details)
    if changed then return apply(key, changed, paged_until, kind, cost, details, last) end
  end

  local total = total_bytes > 0 and unpack(UINT[total_bytes], value, stop - total_bytes)
  local numbers, len, fits, shares_slot = numbers, numbers_len + 2, true, stop > start
  local can_fit, room = true, 2 ^ 53
  numbers[len - 1], numbers[len] = now, generation
  for window = details + 4, last, 3 do
    local limit, length, slot = args[window], args[window + 1], args[window + 2]
    local edge = now - (length < keep and length or keep)
    if slot > 0 then
      edge = now - length - (now - length) % slot
      if edge < now - keep then edge = now - keep end
      shares_slot = shares_slot and latest + -latest % slot >= now
    else
      shares_slot = false
    end

    local used, time = 0, now
    if latest > edge and stop > start then
      local first = start
      time = base + unpack(time_field, value, start)
      if time <= edge then
        first = seek(value, start + width, stop - width, width, time_field, edge - base)
        time = base + unpack(time_field, value, first)
      end
      used = total and total - unpack(UINT[total_bytes], value, first - total_bytes)
        or (stop - first) / width
    end
    if paged_until and edge < paged_until then used, time = long.count(edge, used, time) end

    -- The wait is for the entry whose expiry makes room. Unless more than one unit is missing,
    -- that is the oldest.
    if (used + cost > limit or limit == 0) and kind ~= RECORD then
      fits = false
      if cost > limit or limit == 0 then
        time, can_fit = now, false
      elseif used + cost > limit + 1 then
        local newest = { text = value, start = start, stop = stop, width = width,
          time_bytes = time_bytes, base = base }
        time = (long or define_long()).pages(paged_until).time_leaving(newest, limit - cost)
      end
    end
    if slot > 0 then time = time + -time % slot end
    if take_more and limit - used < room then room = limit - used end
    len = len + 2
    numbers[len - 1], numbers[len] = used, time + length - reading
  end

  local write, ban_sign = call, 1
  if kind == CHECK then
    if not fits and can_fit and args[details + 3] > 0 and banned_until <= now then
      edit(key, value, start, stop, paged_until, now).ban(args[details + 3])
      ban_sign = -1
    end
    fits = fits and banned_until <= now
    if group then
      fits = fits and group.fits
      write, group.fits = defer, fits
    end
  end

  if kind == USAGE then
    -- Counting changes nothing.
  elseif fits and cost > 0 then
    -- Up to MOST_FREE callers of cost 1 get an entry each, so that their log needs no totals.
    local most_entries = cost == 1 and not paged_until and MOST_FREE or 1
    if take_more then cost = cost + take_more(room - cost) end
    -- In counter mode, an admission replaces the newest entry if that is in the same slot.
    local at = shares_slot and stop - width or stop
    -- There is no `entry` if it needs wider fields than the log has.
    local time_fits, entry, entries = now - base < 2 ^ (8 * time_bytes - 1), nil, 1
    if time_fits and total and total + cost < 2 ^ (8 * total_bytes - 1)
      and total < (kind == RECORD and 2 ^ 44 or 2 ^ 52) then
      entry = pack(time_field .. UINT[total_bytes], now - base, total + cost)
    elseif time_fits and not total and cost <= most_entries and not shares_slot then
      entry, entries = pack(time_field, now - base), cost
      if entries > 1 then entry = entry:rep(entries) end
    end

    local has_room = at + entries * width + 6 <= #value
      or paged_until and at < start + PAGE_ENTRIES * width
    local first, held
    if not (entry and has_room) then
      first = seek(value, start, at, width, time_field, now - keep - base)
      held = (at - first) / width + entries
    end
    if entry and has_room and not (paged_until and write == defer and long.save_will_trim()) then
      -- The TTL goes first: scripts don't roll back, and an entry must not outlast its key.
      if latest < ttl_holds_from then write('PEXPIRE', key, ttl(now + keep)) end
      if paged_until then
        long.save((shares_slot and value:sub(1, at - 1) or value) .. entry, write)
      else
        write('SETRANGE', key, offset_of(at), entry)
      end
    elseif entry and not paged_until and held < args[details + 2]
      and (held <= SHORT_LOG or not (long or define_long()).pages().can_remake(key)) then
      value = value:sub(1, start - total_bytes - 1) .. value:sub(first - total_bytes, at - 1)
        .. entry .. free_space(width, held)
      write('SET', key, value, 'PX', ttl(now + keep))
    elseif write == defer then
      -- Only one log can be open for these changes, so this one is opened again afterwards.
      defer(RECORD, key, cost, details, last)
    else
      edit(key, value, start, stop, paged_until, now).record(cost, shares_slot, details, last)
    end
  elseif key == KEYS[seed % #KEYS + 1] then
    -- Puts back a TTL that someone has removed. That is rare, so one key a run is enough.
    call('PEXPIRE', key, ttl(now + keep), 'NX')
  end
  if banned_until > now then return ban_sign * (banned_until - reading) end
end

