-- Finds the job that a user means: by id, else by name, else by a prefix of its id.
-- In:  the reference, 1 if it is long enough to be a prefix.
-- Out: the matching ids. More than one means that the prefix is ambiguous.
--      {{its id}} if the newest job of that name shares it with others of its batch.

local function find(id)
  return Load.job(id) or Gone.read(id)
end

local reference = ARGV[1]
if find(reference) then return {reference} end

local function shares_name_in_batch(job)
  if not job.batch then return false end
  -- A batch's jobs are neighbours here, but for jobs of that name that were submitted meanwhile.
  for _, id in ipairs(call('ZREVRANGE', KEY.name .. reference, 1, 250)) do
    local batch = call('HGET', KEY.job .. id, 'batch') or (Gone.read(id) or {}).batch
    if batch == job.batch then return true end
  end
  return false
end

while true do
  local newest = call('ZREVRANGE', KEY.name .. reference, 0, 0)[1]
  if not newest then break end
  local job = find(newest)
  if job and shares_name_in_batch(job) then return {{newest}} end
  if job then return {newest} end
  call('ZREM', KEY.name .. reference, newest)
end

local matches = {}
if ARGV[2] == '1' then
  local from, to = '[' .. reference, '[' .. reference .. '\255'
  for _, id in ipairs(call('ZRANGEBYLEX', KEY.ids, from, to, 'LIMIT', 0, 4)) do
    if Load.job(id) then matches[#matches + 1] = id end
  end
end
return matches
