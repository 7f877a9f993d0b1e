-- Tells the scheduler what to read again. A subject is a kind and a name, as facts.lua lists them.
-- While the fleet is contested, workers start only the jobs that the scheduler offers them.

function Changes.note(kind, name)
  memo.changed = memo.changed or {}
  memo.changed[kind .. ' ' .. name] = true
end

function Changes.is_contested()
  if memo.is_contested == nil then memo.is_contested = call('EXISTS', KEY.contested) == 1 end
  return memo.is_contested
end

-- For work that only the scheduler can place. The count tells it that more has come.
function Changes.contest()
  if not memo.has_contested then call('INCR', KEY.contested) end
  memo.is_contested, memo.has_contested, memo.wakes = true, true, true
end

function Changes.wake_scheduler()
  memo.wakes = true
end

-- For the end of a call. Without a contest, the scheduler reads the changes once a second.
-- A spoilt key must not cost the call its replies. The scheduler mends it and reads all anew.
function Changes.publish()
  local subjects = {}
  for subject in pairs(memo.changed or subjects) do subjects[#subjects + 1] = subject end
  for i = 1, #subjects, 1000 do  -- `unpack` has a limit.
    redis.pcall('SADD', KEY.changed, unpack(subjects, i, math.min(i + 999, #subjects)))
  end
  local wakes = memo.wakes or subjects[1] and Changes.is_contested()
  if wakes then redis.pcall('ZADD', KEY.wakeup, '0', '') end
end
