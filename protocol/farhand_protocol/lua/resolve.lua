-- Finds the job that a user means: by id, else by name, else by a prefix of its id.
-- In:  the reference, 1 if it is long enough to be a prefix.
-- Out: the matching ids. More than one means that the prefix is ambiguous.
--#include load

local reference = ARGV[1]
if load_job(reference) then return {reference} end

while true do
  local newest = call('ZREVRANGE', KEY.name .. reference, 0, 0)[1]
  if not newest then break end
  if load_job(newest) then return {newest} end
  call('ZREM', KEY.name .. reference, newest)
end

local matches = {}
if ARGV[2] == '1' then
  local from, to = '[' .. reference, '[' .. reference .. '\255'
  for _, id in ipairs(call('ZRANGEBYLEX', KEY.ids, from, to, 'LIMIT', 0, 4)) do
    if load_job(id) then matches[#matches + 1] = id end
  end
end
return matches
