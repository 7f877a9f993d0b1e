-- Kills a session's turns and its process, and forgets its set-up and its conversation.
-- In:  its key.
-- Out: nil if there is no such session; 'again' while it has more waiting turns to kill; else the
--      ids of the jobs that have yet to end.

local PAGE = 40

local key = ARGV[1]

local function kill_all(ids)
  for _, id in ipairs(ids) do
    local turn = Load.job(id)
    if turn and Job.UNFINISHED[turn.state] then Attempt.kill(turn, 'session_closed') end
    call('ZREM', KEY.line .. key, id)
  end
end

Lease.reap()
local session = Seats.read_session(key)
if not session then return nil end

-- Newest first, so that none of them comes to the front of the line and starts.
if call('ZCARD', KEY.line .. key) > PAGE then
  kill_all(call('ZREVRANGE', KEY.line .. key, 0, PAGE - 1))
  return 'again'
end
local waiting, ending = call('ZRANGE', KEY.line .. key, 0, -1), {}
call('DEL', KEY.line .. key)
Folder.discard(key)
call('HDEL', KEY.session .. key, 'dialect', 'setup', 'data', 'agent_id', 'cost',
  'had_context', 'turns', 'needs', 'limits', 'workspace', 'spent', 'max_cost')
for _, id in ipairs({session.turn or '', session.job or ''}) do
  local job = id ~= '' and Job.read(id)
  if job and job.owner then ending[#ending + 1] = id end
  if job and job.owner and job.session then Inbox.order_kill(job, 'session_closed') end
end
Seats.stop_process(session, 'session_closed')
kill_all(waiting)
Line.advance(key)
if not Seats.read_session(key) then Line.forget(key) end
return ending
