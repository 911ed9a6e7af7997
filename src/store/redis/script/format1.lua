-- Opens a log of format 1. A short one is rewritten. A long one gets a new head, and its pages stay
-- as they are until they expire, so that no log takes long.
--
-- Those pages are runs of 16 fields. An entry is a time, or from field `plain_stop` on, a time and
-- the running total before it. The last page also gets the fields that were beside the old header,
-- the final total, and a trailer that says where each kind of entry is.

local OLD_HEADER, OLD_HEADER_BYTES = '>c3I4BI4I7I7I7I7I2B', 43
local OLD_EXTRAS, OLD_EXTRA_BYTES = '>I4I7I7I7', 25
local FIELD, FIELD_BYTES, PAGE_FIELDS = '>I7', 7, 16
local TRAILER, TRAILER_BYTES = '<BI6I6I7', 20
-- Format 1 did not record how many units a quota needs exactly, so this is more than any does.
local ALL_EXACT = 44

local function old_page(number)
  local text = call('LINDEX', open_key, place(number))
  if number < format_1_pages and #text ~= PAGE_FIELDS * FIELD_BYTES then error('DAMAGED') end
  return text
end

function editor.read_format_1(number)
  local final = old_page(format_1_pages)
  local skip, plain_stop, stop, plain_total = unpack(TRAILER, final, #final - TRAILER_BYTES + 1)
  local text, offset = final, PAGE_FIELDS * (number - 1)
  if number < format_1_pages then
    -- An entry's cost comes from the total after it, which may be on the next page.
    text, stop = old_page(number) .. old_page(number + 1), offset + PAGE_FIELDS
  end
  local function field(index)
    return (unpack(FIELD, text, (index - offset) * FIELD_BYTES + 1))
  end
  local function total_before(index)
    return index > plain_stop and field(index + 1) or (plain_total - plain_stop + index) % WRAP
  end

  local index, times, costs = max(offset, skip), {}, {}
  if index > plain_stop then index = index + (index - plain_stop) % 2 end
  while index < stop do
    local time, following = field(index), index + (index < plain_stop and 1 or 2)
    if time < (times[#times] or 0) or time > paged_until then error('DAMAGED') end
    times[#times + 1] = time
    costs[#costs + 1] = (total_before(following) - total_before(index)) % WRAP
    index = following
  end
  local page = encode(times, costs, 1, #times, times[1])
  page.mark, page.node, long.work = total_before(index), 0, long.work + 4
  return page
end

-- Returns what `long.open` does.
function editor.migrate(last, details)
  local _, skip, count, base, checksum, extra_bytes
  _, generation, skip, count, oldest, paged_until, keep, base, checksum, extra_bytes =
    unpack(OLD_HEADER, last)
  local costed, total = 0, 0
  shorter_since, shorter_keep = 0, 0
  if extra_bytes == OLD_EXTRA_BYTES then
    costed, total, shorter_since, shorter_keep = unpack(OLD_EXTRAS, last, OLD_HEADER_BYTES + 1)
  end
  local loose, plain_stop = last:sub(OLD_HEADER_BYTES + extra_bytes + 1), skip + count - costed
  local stop = plain_stop + 2 * costed
  local full_pages = (stop - #loose / FIELD_BYTES) / PAGE_FIELDS
  local extras = (7 * costed + total + shorter_since + shorter_keep) % 65521
  local sum = generation + 3 * skip + 5 * count + paged_until - oldest + base + keep + extras
  if checksum ~= sum % 65521 or full_pages % 1 > 0 or #loose >= PAGE_FIELDS * FIELD_BYTES then
    error('DAMAGED')
  end

  key, now, notes = open_key, max(reading, paged_until), ''
  may_merge, shorter_bits = shorter_keep > 0, ALL_EXACT
  exact_bits = keep == args[details] and args[details + 1] % MAY_MERGE or ALL_EXACT
  newest = encode({}, {}, 1, 0, base, now)
  if count == 0 then
    local empty = header_for(newest)
    open_key = nil
    call('SET', key, empty, 'KEEPTTL')
    return empty
  end

  -- Format 1 could give any log an even generation, which would now pass for a reset's.
  generation = generation + 1 - generation % 2
  open_with_no_pages()
  next_page, format_1_pages, sealed, oldest_at = full_pages + 1, full_pages + 1, total, 0
  loose = loose .. pack('>I7I7', 0, total)
  local plain_total = 0
  if costed > 0 then
    local number, within = floor((plain_stop + 1) / PAGE_FIELDS) + 1, (plain_stop + 1) % PAGE_FIELDS
    local text = number > full_pages and loose or old_page(number)
    plain_total = unpack(FIELD, text, within * FIELD_BYTES + 1)
  end
  units = count - costed + (total - plain_total) % WRAP

  local final = loose .. pack(TRAILER, skip, plain_stop, stop, plain_total)
  rehearse()
  call('PEXPIRE', open_key, ttl(now + keep))
  if full_pages > 0 then
    final = old_page(full_pages) .. final
  else
    call('RPUSH', open_key, last)
    next_page = 2
  end
  format_1_pages = next_page - 1
  call('LSET', open_key, '-2', final)
  local value = header_for(newest)
  long.save(value, call)
  if format_1_pages <= FEW_PAGES then return editor.shorten() end
  return value, paged_until
end

