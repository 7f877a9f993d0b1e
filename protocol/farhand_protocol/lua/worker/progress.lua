-- Stores what an agent's turn is doing or has come to, and what its session needs to resume.
-- In:  job id, worker id, attempt; then, each or '', its current tool, its open question as JSON,
--      what the session has spent in all, and the id of its conversation. At its end also its
--      answer as JSON, and its conversation's total cost or ''.
-- Out: nothing.
local job, tool, question, spent, agent_id, answer, cost = Job.read(ARGV[1]), unpack(ARGV, 4, 9)
if not (Job.is_owned(job, ARGV[2], ARGV[3]) and job.session) then return end

call('HDEL', KEY.turn .. job.id, 'tool', 'question')
if tool ~= '' then call('HSET', KEY.turn .. job.id, 'tool', tool) end
if question ~= '' then call('HSET', KEY.turn .. job.id, 'question', question) end
if answer and call('HSETNX', KEY.turn .. job.id, 'answer', answer) == 1 then
  Job.add_size(job, #answer)
end
local session = Seats.read_session(job.session)
if not (session and session.dialect and session.turn == job.id) then return end
if spent ~= '' then Seats.update_session(session, {spent = spent}) end
if agent_id == '' then return end
Seats.update_session(session, {agent_id = agent_id, cost = cost and cost ~= '' and cost})
-- Its agent has begun a conversation, so its set-up stays however the turn ends.
if job.tries_setup then
  Setup.settle(job.session, true)
  Job.unset(job, 'tries_setup')
end
