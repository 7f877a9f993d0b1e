-- Kills a session's turns and its process, and forgets its set-up and its conversation.
-- In:  its key. The caller first kills all but a few of its waiting turns.
-- Out: nil if there is no such session, else the ids of the jobs that have yet to end.
local key = ARGV[1]
Lease.reap()
local session = Seats.read_session(key)
if not session then return nil end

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
for _, id in ipairs(waiting) do scripts.kill({id, 'session_closed', '', ''}) end
Line.advance(key)
if not Seats.read_session(key) then Line.forget(key) end
return ending
