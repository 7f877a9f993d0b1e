-- The answers that a job has given to its latest requests, so that a replay is not applied again.

-- A probe's answer is large, and taking another does no harm.
local MOST_REMEMBERED = {request = 1000, writer = 1000, probe = 64}

function Requests.recent_key(id, kind)
  return KEY.recent .. id .. ':' .. kind
end

function Requests.remember(job, kind, request_id, answer)
  local answers, recent = KEY.requests .. job.id, Requests.recent_key(job.id, kind)
  call('HSET', answers, request_id, answer)
  local is_new = call('ZADD', recent, clock[1] * 1e6 + clock[2], request_id) == 1
  if is_new and call('ZCARD', recent) > MOST_REMEMBERED[kind] then
    local oldest = call('ZRANGE', recent, 0, 0)[1]
    call('ZREM', recent, oldest)
    call('HDEL', answers, oldest)
  end
  call('EXPIRE', answers, 86400)
  call('EXPIRE', recent, 86400)
end

function Requests.may_have_dropped(job, kind)
  return call('ZCARD', Requests.recent_key(job.id, kind)) >= MOST_REMEMBERED[kind]
end

function Requests.forget(id)
  call('DEL', KEY.requests .. id)
  for kind in pairs(MOST_REMEMBERED) do call('DEL', Requests.recent_key(id, kind)) end
end
