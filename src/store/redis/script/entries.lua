-- Entries as two tables, `times` and `costs`, for the changes that rewrite them.

-- A log stays a string of any length while its hash slot migrates, and `spread` fails at 8,000.
local MOST_SPREAD = 4096

-- Appends the entries of `page` that come after `edge`.
local function decode(page, edge, times, costs)
  local text, width, base, len = page.text, page.width, page.base, #times
  local from, total_bytes = after(page, edge), width - page.time_bytes
  local before = total_bytes > 0 and unpack(UINT[total_bytes], text, from - total_bytes)
  local fields = UINT[page.time_bytes] .. (UINT[total_bytes] or '')
  for at = from, page.stop - 1, width do
    local time, total = unpack(fields, text, at)
    len = len + 1
    times[len], costs[len], before = base + time, before and total - before or 1, before and total
  end
  long.work = long.work + (page.stop - from) / width / 4
end

local function sum_of(costs)
  local sum = 0
  for index = 1, #costs do sum = sum + costs[index] end
  return sum
end

-- The size of a field that holds `number` with its highest bit clear.
local function bytes_for(number, least)
  while least < 7 and number >= 2 ^ (8 * least - 1) do least = least + 1 end
  return least
end

local function page_of(text, width, time_bytes, base)
  return { text = text, start = width - time_bytes + 1, stop = #text + 1, width = width,
    time_bytes = time_bytes, base = base }
end

-- A page of entries `from` to `to`. One that will be appended to from `now` on gets wider fields.
local function encode(times, costs, from, to, base, now)
  local sum, is_plain, fields = 0, true, {}
  for index = from, to do sum, is_plain = sum + costs[index], is_plain and costs[index] == 1 end
  local time_bytes = now and bytes_for(2 * (now - base), 4) or bytes_for(times[to] - base, 1)
  local total_bytes = is_plain and 0 or now and bytes_for(2 * sum, 3) or bytes_for(sum, 1)

  local total, len = 0, 0
  for index = from, to do
    len = len + 1
    fields[len] = times[index] - base
    if not is_plain then
      len, total = len + 1, total + costs[index]
      fields[len] = total
    end
  end
  local layout, pieces = UINT[time_bytes] .. (UINT[total_bytes] or ''), { ('\0'):rep(total_bytes) }
  for at = 1, len, MOST_SPREAD do
    local count = min(MOST_SPREAD, len - at + 1)
    local entries = is_plain and count or count / 2
    pieces[#pieces + 1] = pack(layout:rep(entries), spread(fields, at, at + count - 1))
  end
  local text = table.concat(pieces)
  return page_of(text, time_bytes + total_bytes, time_bytes, base)
end

local function write(number, page)
  local text = page.text:sub(1, page.stop - 1)
    .. pack(PAGE, page.width, page.time_bytes, page.base, page.mark, page.node)
  call('LSET', open_key, place(number), text)
  page.text, cache[number] = text, page
end

