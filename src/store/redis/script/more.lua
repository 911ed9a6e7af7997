-- Lets a check record more than its own cost: the costs of the callers who share its step, or
-- units that a replica takes ahead. A step of one of these kinds comes just before that check.

-- A replica takes at most one part in this many of the room that its check leaves.
local ROOM_PARTS = 16

-- The costs of the callers who have no answer yet are `args[waiting..last_waiting]`.
local waiting, last_waiting, wanted, taken

local function take_callers(room)
  local units, first = 0, waiting
  while waiting <= last_waiting and units + args[waiting] <= room do
    units, waiting = units + args[waiting], waiting + 1
  end
  taken = waiting - first
  return units
end

local function take_ahead(room)
  taken = math.min(wanted, math.floor(room / ROOM_PARTS))
  return taken
end

more = {}

function more.start(step)
  wanted, waiting, last_waiting = args[step + 3], step + 5, step + 4 + args[step + 4]
  take_more, taken = args[step] == SHARED and take_callers or take_ahead, nil
end

-- Adds a number to the check's answer: the units taken ahead, or how many more callers it is for.
-- If some callers are left, the step becomes the next one's, and must run again.
function more.finish(step, has_failed)
  local first = waiting
  if has_failed then
    waiting = last_waiting + 1
  elseif not taken then
    -- A refusal is also the answer for the same cost again.
    while waiting <= last_waiting and args[waiting] == args[step + 3] do waiting = waiting + 1 end
  end
  numbers_len = numbers_len + 1
  numbers[numbers_len], taken = (taken or 0) + waiting - first, nil
  if waiting > last_waiting then
    take_more = nil
    return false
  end
  args[step + 3], waiting = args[waiting], waiting + 1
  return true
end

