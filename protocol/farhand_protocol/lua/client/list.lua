-- One page of job ids, newest first.
-- In:  the sequence number to stay below, page size, states as JSON, `key=value` tags as JSON,
--      and 1 to include the jobs with those tags that have gone.
-- Out: {the sequence number for the next page or 0 after the last, ids}.

local below, size = '(' .. ARGV[1], tonumber(ARGV[2])
local states, tags = cjson.decode(ARGV[3]), cjson.decode(ARGV[4])
Lease.reap()
Load.due_jobs()

local found = {}
local function collect(index, is_gone)
  local flat = call('ZREVRANGEBYSCORE', index, below, '-inf', 'WITHSCORES', 'LIMIT', 0, size)
  for i = 1, #flat, 2 do
    found[#found + 1] = {id = flat[i], sequence = tonumber(flat[i + 1]), is_gone = is_gone}
  end
end

-- Walk whichever is shorter: the states' indexes together, or the rarest tag's.
local wanted, shortest, rarest = {}, 0, nil
for _, state in ipairs(states) do
  wanted[state], shortest = true, shortest + call('ZCARD', KEY.state .. state)
end
for _, tag in ipairs(tags) do
  local count = call('ZCARD', KEY.tag .. tag)
  if count < shortest then shortest, rarest = count, tag end
end
if rarest then collect(KEY.tag .. rarest) end
for _, state in ipairs(rarest and {} or states) do collect(KEY.state .. state) end
if ARGV[5] == '1' and tags[1] then collect(KEY.gone_with .. tags[1], true) end
table.sort(found, function(a, b) return a.sequence > b.sequence end)

local function matches(id)
  for _, tag in ipairs(tags) do
    if tag ~= rarest and not call('ZSCORE', KEY.tag .. tag, id) then return false end
  end
  return not rarest or wanted[call('HGET', KEY.job .. id, 'state')]
end

local function gone_matches(id)
  for _, tag in ipairs(tags) do
    if not call('ZSCORE', KEY.gone_with .. tag, id) then return false end
  end
  return wanted[(Gone.read(id) or {}).state]
end

local ids = {}
for i = 1, math.min(#found, size) do
  local is_wanted = found[i].is_gone and gone_matches or matches
  if is_wanted(found[i].id) then ids[#ids + 1] = found[i].id end
end
return {#found >= size and found[size].sequence or 0, ids}
