-- Finds a job that several indexes share, without reading jobs.

local MOST_LEAPS, PAGE = 32, 1000

-- Compares a page of each index, from `bound` down. Returns the newest job that all have, or else
-- nil and the sequence number down to which there is none.
local function compare_pages(indexes, bound)
  local counts, reached, page = {}, 0, nil
  for _, index in ipairs(indexes) do
    page = call('ZREVRANGEBYSCORE', index, bound, '-inf', 'LIMIT', 0, PAGE)
    for _, id in ipairs(page) do counts[id] = (counts[id] or 0) + 1 end
    if #page == PAGE then reached = math.max(reached, call('ZSCORE', index, page[PAGE])) end
  end
  for _, id in ipairs(page) do
    if counts[id] == #indexes then return id end
  end
  return nil, reached
end

-- All are scored by sequence number, so each can leap over the jobs that another lacks. Where their
-- jobs alternate the leaps are short, and whole pages are quicker.
local function newest_in_all(indexes)
  local bound, agreed, leaps, id = '+inf', 0, 0, nil
  while agreed < #indexes do
    leaps = leaps + 1
    if leaps % MOST_LEAPS == 0 then
      id, bound = compare_pages(indexes, bound)
      if id then return id end
      agreed = 0
    end
    local index = indexes[(leaps - 1) % #indexes + 1]
    local found = call('ZREVRANGEBYSCORE', index, bound, '-inf', 'WITHSCORES', 'LIMIT', 0, 1)
    if #found == 0 then return nil end
    agreed = found[2] == bound and agreed + 1 or 1
    id, bound = found[1], found[2]
  end
  return id
end

local function newest_in_states(states, ...)
  for _, state in ipairs(states) do
    local id = newest_in_all({KEY.state .. state, ...})
    if id then return id end
  end
end

-- These two take the keys of the indexes. The likeliest job to end last is found first.
function Search.unfinished(...)
  return newest_in_states({'waiting', 'queued', 'paused', 'running'}, ...)
end

function Search.unsuccessful(...)
  return newest_in_states({'failed', 'timed_out', 'killed', 'lost', 'skipped'}, ...)
end
