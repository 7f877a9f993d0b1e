-- Stores what an agent's turn is doing, for its session's status.
-- In:  job id, worker id, attempt; then, each or '', its current tool, its open question as JSON,
--      what the session has spent in all, and the id of its conversation.
-- Out: nothing.

local job, tool, question, spent, agent_id = Job.read(ARGV[1]), unpack(ARGV, 4, 7)
if not (Job.is_owned(job, ARGV[2], ARGV[3]) and job.session) then return end

call('HDEL', KEY.turn .. job.id, 'tool', 'question')
if tool ~= '' then call('HSET', KEY.turn .. job.id, 'tool', tool) end
if question ~= '' then call('HSET', KEY.turn .. job.id, 'question', question) end
local session = Seats.read_session(job.session)
if not (session and session.dialect and session.turn == job.id) then return end
if spent ~= '' then Seats.update_session(session, {spent = spent}) end
if agent_id ~= '' then
  Seats.update_session(session, {agent_id = agent_id})
  Setup.confirm(job)
end
