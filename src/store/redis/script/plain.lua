-- Fast path for the run's first step: exact windows, every cost 1, and a short log that has room.
-- It sets `values[i]` to `true` for each key that it answers. If that is all of them, the run ends
-- here, before the rest of the script has defined anything.
--
-- Offsets into a step: 0 kind, 1 and 2 the range of keys, 3 cost, 4 the number of details, 5 keep,
-- 6 plan, 7 merge_at, 8 ban, and from 9 on each window's limit, length and slot.

local CHECK, REFUND, FIRST_STEP = 1, 5, 4
if args[FIRST_STEP] == CHECK and args[FIRST_STEP + 3] == 1 and args[FIRST_STEP + 11] == 0 then
  local details, last = FIRST_STEP + 5, FIRST_STEP + 4 + args[FIRST_STEP + 4]
  local wanted_keep, wanted_plan, start = args[details], args[details + 1], HEADER_BYTES + 1
  local is_only_step = last + 1 == #args
  local find, try, is_done = string.find, redis.pcall, is_only_step

  for index = 1, args[FIRST_STEP + 2] do
    local value, is_plain, fits = values[index], false, true
    local width, generation, base, stop, field, latest
    if value and #value > start then
      local magic, time_bytes, plan, extra_bytes, keep, checksum
      magic, width, time_bytes, plan, extra_bytes, generation, keep, base, checksum =
        unpack(HEADER, value)
      stop, field = find(value, FREE, start, true), width == 4 and '<I4' or width == 5 and '<I5'
      if field and width == time_bytes and extra_bytes == 0
        and stop and stop > start and (stop - start) % width == 0
        and magic == MAGIC and plan % 256 >= wanted_plan and keep == wanted_keep
        and (magic + 2 * width + plan + generation + keep + base) % 65521 == checksum then
        latest = base + unpack(field, value, stop - width)
        is_plain = latest <= reading and reading - base < (width == 4 and 2 ^ 31 or 2 ^ 39)
      end
    end

    numbers[numbers_len + 1], numbers[numbers_len + 2] = reading, generation or 0
    numbers_len = numbers_len + 2
    for window = details + 4, last, 3 do
      local limit, edge, used, time = args[window], reading - args[window + 1], 0, reading
      if is_plain and latest > edge then
        local first = start
        time = base + unpack(field, value, start)
        if time <= edge then
          first = seek(value, start + width, stop - width, width, field, edge - base)
          time = base + unpack(field, value, first)
        end
        used = (stop - first) / width
      end
      is_plain = is_plain and args[window + 2] == 0 and limit > 0 and used <= limit
      fits = fits and used < limit
      numbers[numbers_len + 1], numbers[numbers_len + 2] = used, time - edge
      numbers_len = numbers_len + 2
    end

    if is_plain and fits then
      is_plain = stop + width + 6 <= #value
      if is_plain and latest < ttl_holds_from then
        is_plain = try('PEXPIRE', KEYS[index], ttl(reading + wanted_keep)) == 1
      end
      is_plain = is_plain
        and try('SETRANGE', KEYS[index], offset_of(stop), pack(field, reading - base)) == #value
    elseif args[details + 3] > 0 then
      -- The refusal may start a ban.
      is_plain = false
    elseif is_plain and index == seed % #KEYS + 1 then
      is_plain = try('PTTL', KEYS[index]) ~= -1
    end
    if is_plain then values[index] = true else is_done = false end
  end
  if is_done then return pack(('<d'):rep(numbers_len), spread(numbers, 1, numbers_len)) end
end

