-- Constants and helpers that rule.lua shares with the code for long logs and for rewriting.

local USAGE, RECORD, BAN, SHARED = 2, 3, 4, 10
local SHORT_LOG, PAGE_ENTRIES, MOST_FREE = 256, 32, 24
-- A header's `plan` has this added if entries may have been merged.
local MAY_MERGE = 256
local UINT = { '<I1', '<I2', '<I3', '<I4', '<I5', '<I6', '<I7' }
-- A header's extras start with what retention.lua needs. A ban may follow, as a tag and its end.
local SHORTER_BYTES, BAN_TAG, BAN_BYTES = 15, 1, 8

-- Each run defines its functions anew, which can take longer than its decisions. So the code for
-- long logs and for every change but an append is defined only when a call needs it.
local long, define_long, more, define_more

local function edit(key, value, start, stop, paged_until, now)
  local is_long = paged_until ~= nil
  return (long or define_long()).pages(is_long).editor().open(key, value, start, stop, is_long, now)
end

local function header(width, time_bytes, plan, extra_bytes, generation, keep, base)
  local sum = MAGIC + width + time_bytes + plan + extra_bytes + generation + keep + base
  return pack(HEADER, MAGIC, width, time_bytes, plan, extra_bytes, generation, keep, base,
    sum % 65521)
end

-- Room for about as many entries again.
local function free_space(width, entries)
  return ('\255'):rep(width * (entries < MOST_FREE and entries or MOST_FREE) + #FREE)
end

