-- Fleet-wide limits on how many jobs run at once. A running job holds a unit of each that it names.

-- A limit that has been removed holds nothing back.
function Limits.have_room(names)
  for name in names:gmatch('[^,]+') do
    local most = tonumber(call('HGET', KEY.limits, name))
    if most and call('SCARD', KEY.holders .. name) >= most then return false end
  end
  return true
end

local function change_holders(command, names, job_id)
  for name in names:gmatch('[^,]+') do
    if call(command, KEY.holders .. name, job_id) == 1 then Changes.note('limit', name) end
  end
end

function Limits.take(job)
  change_holders('SADD', job.limits, job.id)
end

-- Without `names`, for a job whose record is lost or damaged, it gives back any that the job holds.
function Limits.give_back(job_id, names)
  change_holders('SREM', names or table.concat(call('HKEYS', KEY.limits), ','), job_id)
end
