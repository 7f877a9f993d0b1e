-- A session that has a sandbox and no workspace keeps its files in a folder on its worker's disk,
-- which outlasts its process. Every session without a workspace gets a name for one.

-- Call for each new process.
function Folder.note(key, host, worker)
  local is_sandboxed = Setup.has_sandbox(host.route)
    or worker.all_labels:find('+~only_sandboxes=', 1, true)
  call('HSETNX', KEY.session .. key, 'folder', 'session.' .. host.id)
  local disks = call('HGET', KEY.session .. key, 'disks') or ''
  if is_sandboxed and worker.disk and not disks:find(worker.disk, 1, true) then
    call('HSET', KEY.session .. key, 'disks', disks .. ' ' .. worker.disk)
  end
end

-- Has it deleted from every disk that the session has used.
function Folder.discard(key)
  local folder, disks = unpack(call('HMGET', KEY.session .. key, 'folder', 'disks'))
  for disk in (disks or ''):gmatch('%S+') do
    call('SADD', KEY.trash .. disk, folder)
    Inbox.send_chores(disk)
  end
  call('HDEL', KEY.session .. key, 'folder', 'disks')
end
