-- Runs steps that Python has chosen, all at once, if what it has read still holds.
-- In:  for each step its name, its number of arguments, and those. A step is a Redis command or one
--      of those below. `expect` takes a value and a command, and ends the script if they differ.
-- Out: each step's reply, or nil if an expectation has failed.
local steps = {changed = Changes.note, contest = Changes.contest, wake = Changes.wake_scheduler,
  offer = Inbox.offer, chores = Inbox.send_chores, contained = Repair.note_contained,
  reap = Lease.reap, lose = Lease.lose, remove_worker = Lease.remove_worker,
  use = Archives.use, release = Archives.release, end_upload = Archives.end_upload,
  use_checkpoint = Checkpoints.use, add_checkpoint = Checkpoints.add, unpin = Checkpoints.unpin,
  release_checkpoint = Checkpoints.release, store_layer = Checkpoints.store_layer,
  release_dropped = Archives.release_dropped, doubt_chunk = Objects.doubt,
  move_output = Output.move_to_store,
  unfinished = Search.unfinished, unsuccessful = Search.unsuccessful, forget = Gone.forget,
  advance_session = Line.advance, stop_session = Line.stop, forget_session = Line.forget,
  drop_stale_holds = Output.drop_stale_holds, unlist_if_unused = Rq.remove_lane_if_unused}

local replies = {}
for name, own in each_call(ARGV) do
  if name == 'expect' then
    if tostring(call(unpack(own, 2)) or '') ~= own[1] then return nil end
  elseif steps[name] then
    replies[#replies + 1] = steps[name](unpack(own)) or false
  else
    replies[#replies + 1] = call(name, unpack(own))
  end
end
return replies
