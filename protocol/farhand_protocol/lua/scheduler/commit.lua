-- Carries out the scheduler's decisions. Each is dropped if it no longer applies.
-- In:  the scheduler's token, its next token, its lease in ms, then three words for each decision.
-- Out: nil if it is not the scheduler, else 1.

if not Changes.pass_fence(ARGV[1], ARGV[2], ARGV[3]) then return nil end

local actions = {}

function actions.offer(worker_id, entry)
  local key = KEY.worker .. worker_id
  local name, offered_at = unpack(call('HMGET', key, 'name', 'offered_at'))
  if not name then return Changes.note('worker', worker_id) end
  if (offered_at or '') == '' then call('HSET', key, 'offered_at', NOW) end
  Inbox.make_ready(worker_id, entry)
end

-- Only `why` reads this.
function actions.reserve(lane, worker_name)
  if worker_name == '' then return call('HDEL', KEY.room, lane) end
  call('HSET', KEY.room, lane, worker_name)
end

function actions.evict(key, worker_id)
  local idle_since = tonumber(call('ZSCORE', KEY.hosted .. worker_id, key)) or -1
  if idle_since >= 0 and idle_since < math.huge then
    Seats.stop_process(Seats.read_session(key), 'session_evicted')
  end
  Changes.note('hosting', worker_id)
end

function actions.restart(key)
  local session = Seats.read_session(key)
  if session and session.waits then Seats.stop_process(session, 'session_restarted') end
end

function actions.hostable(key, answer)
  local session = Seats.read_session(key)
  if session and session.waits then Seats.update_session(session, {hostable = answer == '1' and 1}) end
end

-- A count of '' begins a contest. Any other ends it, unless more work has come for the scheduler.
function actions.contest(count)
  if count == '' then return call('INCR', KEY.contested) end
  if call('GET', KEY.contested) == count then call('DEL', KEY.contested) end
end

for i = 4, #ARGV, 3 do Faults.try(actions[ARGV[i]], ARGV[i + 1], ARGV[i + 2]) end
return 1
