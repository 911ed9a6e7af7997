-- How much history a log keeps, as in src/log/retention.rs.

local function outlasts(keep_a, bits_a, keep_b, bits_b)
  return keep_a > keep_b or keep_a == keep_b and bits_a > bits_b
end

-- Has the log keep what a quota needs, and forget a ban that is over. If that changes the header,
-- returns the new value.
function editor.keep_for(details)
  local wanted, wanted_bits = args[details], args[details + 1] % MAY_MERGE
  local before, old_keep = header_for(newest), keep
  local is_empty = not is_long and after(newest, now - keep) == newest.stop
  if banned_until <= now then forget_ban() end

  if wanted >= keep or is_empty then
    if wanted ~= keep or wanted_bits > exact_bits then keep, exact_bits = wanted, wanted_bits end
    shorter_since, shorter_keep, shorter_bits = 0, 0, 0
  else
    if shorter_keep == 0 then shorter_since = now end
    if outlasts(wanted, wanted_bits, shorter_keep, shorter_bits) then
      shorter_keep, shorter_bits = wanted, wanted_bits
    end
    if now - shorter_since >= keep then
      keep, exact_bits = shorter_keep, shorter_bits
      shorter_since, shorter_keep, shorter_bits = now, wanted < keep and wanted or 0, wanted_bits
    end
  end
  may_merge = may_merge or args[details + 1] >= MAY_MERGE or shorter_keep > 0
  if header_for(newest) == before then return nil end

  -- What has expired under the old `keep` stays gone.
  local times, costs = live_entries({}, {}, now - old_keep)
  -- An empty log is stored by its first admission. Until then, a reset's own TTL stands.
  if is_empty then return header_for(encode(times, costs, 1, 0, now, now)) end
  return save(times, costs, 1)
end

