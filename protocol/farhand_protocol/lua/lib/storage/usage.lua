-- How many bytes Farhand's data takes, by its own count, and how many it may take.

function Usage.total()
  memo.usage = memo.usage or tonumber(call('GET', KEY.usage) or 0)
  return memo.usage
end

function Usage.add(bytes)
  memo.usage = call('INCRBY', KEY.usage, string.format('%d', bytes))
end

-- The budget, and the limit that workers were given, which is more if Redis has less room.
function Usage.budget()
  memo.limits = memo.limits or call('HMGET', KEY.upkeep, 'budget', 'most')
  return tonumber(memo.limits[1]) or math.huge, tonumber(memo.limits[2]) or RULE.DEFAULT_MOST
end

-- For a script that has added data, which can come faster than the scheduler's rounds of upkeep.
function Usage.ask_for_room()
  if Usage.total() <= RULE.CROWDED * Usage.budget() then return end
  Changes.note('usage', '')
  Changes.wake_scheduler()
end
