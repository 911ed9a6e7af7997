-- Fast path for the run's first checks under one window in counter mode: a short log with totals,
-- which has room for the cost and for the entry. It marks values, and reads steps, as plain.lua
-- does.

local step, first_key = FIRST_STEP, 1
-- Refunds go first, so their keys are left to the rest of the script.
while args[step] == REFUND do
  if args[step + 2] >= first_key then first_key = args[step + 2] + 1 end
  step = step + 5 + args[step + 4]
end
if args[step] == CHECK and args[step + 4] == 7 and args[step + 11] > 0 and args[step + 3] > 0 then
  local cost, wanted_keep, wanted_plan = args[step + 3], args[step + 5], args[step + 6]
  local limit, length, slot = args[step + 9], args[step + 10], args[step + 11]
  local edge = reading - length - (reading - length) % slot
  local find, try, numbers = string.find, redis.pcall, numbers
  -- The fields of the last log that was read. Most logs of a run have the same.
  local known_width, known_time_bytes, start, fields, first_fields, time_room, total_room

  for index = first_key > args[step + 1] and first_key or args[step + 1], args[step + 2] do
    local value = values[index]
    if value and #value > HEADER_BYTES then
      local magic, width, time_bytes, plan, extra_bytes, generation, keep, base, checksum =
        unpack(HEADER, value)
      if magic == MAGIC and extra_bytes == 0 and plan == wanted_plan and keep == wanted_keep
        and width > time_bytes
        and (magic + width + time_bytes + plan + generation + keep + base) % 65521 == checksum then
        if width ~= known_width or time_bytes ~= known_time_bytes then
          local total_bytes = width - time_bytes
          known_width, known_time_bytes, start = width, time_bytes, HEADER_BYTES + total_bytes + 1
          fields = '<I' .. time_bytes .. 'I' .. total_bytes
          first_fields = '<I' .. total_bytes .. 'I' .. time_bytes
          time_room, total_room = 2 ^ (8 * time_bytes - 1), 2 ^ (8 * total_bytes - 1)
        end
        local stop = find(value, FREE, start, true)
        if stop and stop > start and (stop - start) % width == 0 then
          local latest, total = unpack(fields, value, stop - width)
          local before, oldest = unpack(first_fields, value, HEADER_BYTES + 1)
          latest = base + latest
          local at = latest + -latest % slot >= reading and stop - width or stop
          if latest <= edge then
            before, oldest = total, reading - base
          elseif base + oldest <= edge then
            local first = seek(value, start + width, stop - width, width, fields, edge - base)
            before, oldest = unpack(first_fields, value, first - width + time_bytes)
          end
          local key, used = KEYS[index], total - before
          if used + cost <= limit and latest <= reading and at + width + 6 <= #value
            and reading - base < time_room and total + cost < total_room and total < 2 ^ 52
            and (latest >= ttl_holds_from or try('PEXPIRE', key, ttl(reading + keep)) == 1)
            and try('SETRANGE', key, offset_of(at), pack(fields, reading - base, total + cost))
              == #value then
            local len, time = 4 * (index - args[step + 1]), base + oldest
            numbers[len + 1], numbers[len + 2], numbers[len + 3] = reading, generation, used
            numbers[len + 4], values[index] = time + -time % slot + length - reading, true
          end
        end
      end
    end
  end
end

