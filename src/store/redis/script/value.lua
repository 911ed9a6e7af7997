-- A short log is one string: a header, the entries, and free space to write more into.
--
-- An entry is a time, counted from the header's `base`, and costs 1. Where `width` leaves room, the
-- running total of costs follows each time, and one more total comes before the first entry.
-- Entries are known by their positions: `start` is the first, and `stop` is just past the last.

local HEADER, HEADER_BYTES, MAGIC = '<I3BBI2BI4I7I7I2', 28, 0x327773
-- Free space ends in these bytes. No stored field has its highest bit set, so entries never contain
-- them.
local FREE = '\255\255\255\255\255\255\255'

-- The first position from `low` up to `high` where `field` is above `floor`, or `high`.
local function seek(text, low, high, width, field, floor)
  while low < high do
    local half = (high - low) / 2
    local middle = low + half - half % width
    if unpack(field, text, middle) > floor then high = middle else low = middle + width end
  end
  return low
end

-- A position as SETRANGE's offset, in digits. Redis would format a number as a float, which takes a
-- tenth of a check's time.
local function offset_of(position)
  local offset = position - 1
  if offset > 999 then return offset end
  local tens, ones = offset % 100, offset % 10
  if offset < 100 then return string.char(48 + (tens - ones) / 10, 48 + ones) end
  return string.char(48 + (offset - tens) / 100, 48 + (tens - ones) / 10, 48 + ones)
end

-- The end of the ban on the log that is being worked on, or 0.
local banned_until = 0

-- A TTL that lasts until `time`, and through that ban. Most keys of a run get the same.
local last_micros, last_ttl
local function ttl(time)
  local micros = (time > banned_until and time or banned_until) - reading
  if micros ~= last_micros then
    last_micros, last_ttl = micros, ('%d'):format((micros + 999) / 1000 + 1000 + ttl_margin)
  end
  return last_ttl
end

