-- Runs a list of operations for one gateway replica, in one round trip. Every key expires.
-- KEYS[1] is the prefix of all keys. Its hash tag keeps them on one node of a cluster.
-- The client repeats a call whose answer it has lost, so each operation must bear that.
local prefix, replica, known_epoch = KEYS[1] .. ':', ARGV[1], ARGV[2]
local confirmed_serial = tonumber(ARGV[3]) -- of the last batch that Redis has answered
local HOUR, DAY, MONTH, HASH_LENGTH = 3600, 86400, 30 * 86400, 32
local call = redis.call
local clock = call('TIME')
local now = clock[1] + clock[2] / 1e6
local ops = {}

local function run(operations)
  local results = {}
  for i, op in ipairs(operations) do results[i] = ops[op[1]](unpack(op, 2)) end
  return results
end

-- The ledger is one hash, so that Redis can evict all of it or nothing: a lease or a tenant that
-- went missing alone could not be noticed. A field's value starts with the time that it expires.

local ledger = prefix .. 'ledger-v2'

-- A full Redis refuses only a script's first write, and never an EXPIRE. So the ledger, which is
-- small, goes on, and the index stops growing.
local is_full = type(redis.pcall('HSETNX', ledger, 'room', '0 ')) == 'table'
call('EXPIRE', ledger, MONTH)

local function get(field)
  local stored = call('HGET', ledger, field)
  local space = stored and string.find(stored, ' ', 1, true)
  local is_fresh = stored and tonumber(string.sub(stored, 1, space - 1)) > now
  return is_fresh and string.sub(stored, space + 1)
end

local function set(field, value, seconds)
  call('HSET', ledger, field, string.format('%.0f ', now + seconds + 1) .. value)
  return call('EXPIRE', ledger, MONTH)
end

local function get_table(field) return cjson.decode(get(field) or '{}') end
local function set_table(field, value, seconds) return set(field, cjson.encode(value), seconds) end

function ops.sweep()
  for _, field in ipairs(call('HKEYS', ledger)) do
    if not get(field) then call('HDEL', ledger, field) end
  end
  return 1
end

-- The index: for each owner a set of its places, and for each place a set of block hashes. Redis may
-- evict any of them. So a set that is whole has a mark, which is all that an empty place keeps.

local WHOLE = 'whole'

local function places_key(owner) return prefix .. 'places:' .. owner end
local function blocks_key(owner, place) return prefix .. 'blocks:' .. owner .. '|' .. place end
local function is_whole(key) return call('SISMEMBER', key, WHOLE) == 1 end

local function block_at(blocks, n)
  return string.sub(blocks, (n - 1) * HASH_LENGTH + 1, n * HASH_LENGTH)
end

local function list_place(owner, place)
  local key = blocks_key(owner, place)
  local has_blocks = call('SCARD', key) > call('SISMEMBER', key, WHOLE)
  call(has_blocks and 'SADD' or 'SREM', places_key(owner), place)
  return call('EXPIRE', places_key(owner), DAY)
end

function ops.change(owner, place, change, blocks)
  local key, hashes = blocks_key(owner, place), {}
  for n = 1, #blocks / HASH_LENGTH do hashes[n] = block_at(blocks, n) end
  if change == 'hold' then call('UNLINK', key) end
  if is_full and change ~= 'drop' then
    call('SREM', key, WHOLE)
  else
    if change == 'hold' then hashes[#hashes + 1] = WHOLE end
    if #hashes > 0 then call(change == 'drop' and 'SREM' or 'SADD', key, unpack(hashes)) end
  end
  call('EXPIRE', key, DAY)
  return list_place(owner, place)
end

-- One of the parts that fill a place again, unless another replica has done so.
function ops.mend(owner, place, blocks, first_block, is_last)
  local key = blocks_key(owner, place)
  if is_full or is_whole(key) then return 0 end
  ops.change(owner, place, 'add', blocks)
  return is_last and call('SISMEMBER', key, first_block) == 1 and call('SADD', key, WHOLE)
end

-- Those of the pairs of an owner and a place that have lost blocks.
local function damaged_among(holders)
  local damaged = {}
  for _, holder in ipairs(holders) do
    local owner, place = unpack(holder)
    if not is_whole(blocks_key(owner, place)) then
      damaged[#damaged + 1] = holder
    elseif call('SISMEMBER', places_key(owner), place) == 0 then
      list_place(owner, place)
    end
  end
  return damaged
end

function ops.audit(holders) return is_full and {} or damaged_among(holders) end

function ops.renew(owner)
  for _, place in ipairs(call('SMEMBERS', places_key(owner))) do
    call('EXPIRE', blocks_key(owner, place), DAY)
  end
  return call('EXPIRE', places_key(owner), DAY)
end

function ops.forget(owner)
  for _, place in ipairs(call('SMEMBERS', places_key(owner))) do
    call('UNLINK', blocks_key(owner, place))
  end
  return call('DEL', places_key(owner))
end

local function match(blocks, owners)
  local found, count, guess = {}, #blocks / HASH_LENGTH, 0
  for _, owner in ipairs(owners) do
    for _, place in ipairs(call('SMEMBERS', places_key(owner))) do
      local key, low, high = blocks_key(owner, place), 0, count
      local function probe(n)
        if n <= low or n > high then return end
        if call('SISMEMBER', key, block_at(blocks, n)) == 1 then low = n else high = n - 1 end
      end
      -- Most holders match as far as the one before them: to the end of the system prompt.
      probe(guess)
      probe(low + 1)
      while low < high do probe(math.ceil((low + high) / 2)) end
      if low > 0 then
        found[#found + 1], guess = { owner, place, low }, low
      end
    end
  end
  return found
end

function ops.look_up(blocks, owners, expected)
  local damaged = damaged_among(expected)
  return { damaged, match(blocks, owners) }
end

-- Records: short texts by name. A lease's note is the record of the same name.

local function record_field(name) return 'record:' .. name end

function ops.read(name) return get(record_field(name)) or '' end

-- An empty record is kept, so that no refill brings back what was deleted.
function ops.write(name, value) return set(record_field(name), value, MONTH) end

function ops.refill(name, value)
  return not get(record_field(name)) and ops.write(name, value)
end

function ops.enrol(name, words)
  -- Older releases kept each list in a key of its own, and a server may still hold those tenants' KV.
  local listed = get(record_field(name)) or call('GET', prefix .. record_field(name)) or ''
  for _, word in ipairs(words) do
    if not string.find(' ' .. listed .. ' ', ' ' .. word .. ' ', 1, true) then
      listed = listed .. ' ' .. word
    end
  end
  ops.write(name, listed)
  return listed
end

function ops.lists(names)
  local lists = {}
  for _, name in ipairs(names) do lists[name] = ops.read(name) end
  return lists
end

-- Replicas: each one's loads, the number of its last batch of writes, and when it lapses.

local replicas = get_table('replicas')

local function is_live(name) return replicas[name] ~= nil and replicas[name].lapses > now end

local function report(serial, loads, seconds)
  for name, entry in pairs(replicas) do
    if entry.lapses + HOUR < now then replicas[name] = nil end
  end
  replicas[replica] = { serial = serial, loads = loads, lapses = now + seconds }
  return set_table('replicas', replicas, DAY)
end

-- A batch that comes again, or after a later one, is left out.
function ops.batch(serial, loads, seconds, operations)
  if serial <= replicas[replica].serial then return 0 end
  run(operations)
  return report(serial, loads, seconds)
end

-- Leases: each replica's count, which lapses with the replica.

local LEASE = 'lease:'

local function held_by_others(name)
  local total = 0
  for holder, entry in pairs(get_table(LEASE .. name)) do
    if holder ~= replica and is_live(holder) then total = total + entry.count end
  end
  return total
end

local function own_entry(name)
  return get_table(LEASE .. name)[replica] or { serial = 0, count = 0 }
end

-- A replica's operations may overtake each other, so only the latest serial number counts.
function ops.hold(name, serial, count, note)
  if own_entry(name).serial >= serial then return 0 end
  local entries = { [replica] = { serial = serial, count = count } }
  for holder, entry in pairs(get_table(LEASE .. name)) do
    if holder ~= replica and is_live(holder) then entries[holder] = entry end
  end
  if note then ops.write(name, note) end
  return set_table(LEASE .. name, entries, MONTH)
end

function ops.lease(name, serial, count, capacity)
  if held_by_others(name) + count > capacity then return false end
  local own, note = own_entry(name), ops.read(name)
  -- When this comes again, the note has gone with the first answer.
  if own.serial >= serial then return { false, '' } end
  ops.hold(name, serial, count, '')
  return { own.count > 0, note }
end

function ops.elsewhere(leases)
  local leased, loads = {}, {}
  for _, name in ipairs(leases) do
    if held_by_others(name) > 0 then leased[#leased + 1] = name end
  end
  for name, entry in pairs(replicas) do
    if name ~= replica and is_live(name) then loads[#loads + 1] = entry.loads end
  end
  return { leased, loads }
end

-- The roster: when each replica last announced itself. One that stops cleanly is struck off.
-- An epoch lasts until the ledger is lost, or goes back to an earlier state.

local epoch = get_table('epoch')

local function drop_notes()
  for _, field in ipairs(call('HKEYS', ledger)) do
    if string.sub(field, 1, #LEASE) == LEASE then ops.write(string.sub(field, #LEASE + 1), '') end
  end
end

local function has_our_writes()
  return replicas[replica] ~= nil and replicas[replica].serial >= confirmed_serial
end

-- Another process has its data from a snapshot, or from a primary that it may have lagged behind.
local function process_id()
  local info = redis.pcall('INFO', 'server') -- which an ACL may forbid
  return type(info) == 'string' and string.match(info, 'run_id:(%x+)')
end

-- `silences` is the roster as the replica last heard it.
function ops.join(serial, loads, seconds, has_moved, silences)
  if replicas[replica] and replicas[replica].serial >= serial then return epoch.id end
  local process, lacks_writes = process_id(), has_moved or not has_our_writes()
  local has_gone_back = epoch.id == known_epoch and lacks_writes
    or process and epoch.process and process ~= epoch.process
  if has_gone_back then drop_notes() end
  if has_gone_back or not epoch.id then
    epoch = { id = replica .. serial, began = now, process = process, follows_loss = has_gone_back }
  end
  if known_epoch ~= '' and known_epoch ~= epoch.id then
    epoch.follows_loss = true
    local roster = get_table('roster')
    for name, silence in pairs(silences) do roster[name] = roster[name] or now - silence end
    set_table('roster', roster, MONTH)
  end
  set_table('epoch', epoch, MONTH)
  report(serial, loads, seconds)
  return epoch.id
end

-- Replicas of older releases cannot see this ledger. To them, we are one that has lost Redis.
local function is_beside_older_release(silent_seconds)
  for _, name in ipairs(call('SMEMBERS', prefix .. 'replicas')) do
    if call('EXISTS', prefix .. 'replica:' .. name) == 1 then
      call('HSET', prefix .. 'roster', replica, string.format('%.3f', now - 2 * silent_seconds))
      call('EXPIRE', prefix .. 'roster', MONTH)
      return true
    end
  end
end

-- Gives the others' silences, or false while one of them may rely on leases that we cannot see.
function ops.announce(silent_seconds)
  local silences, roster = {}, get_table('roster')
  for name, announced in pairs(roster) do
    if now - announced > MONTH then
      roster[name] = nil
    elseif name ~= replica then
      silences[name] = now - announced
    end
  end
  roster[replica] = now
  set_table('roster', roster, MONTH)
  set_table('epoch', epoch, MONTH)
  local is_early = epoch.follows_loss and now < epoch.began + silent_seconds
  return not is_beside_older_release(silent_seconds) and not is_early and silences
end

function ops.leave()
  local roster = get_table('roster')
  roster[replica], replicas[replica] = nil, nil
  set_table('roster', roster, MONTH)
  return set_table('replicas', replicas, DAY)
end

-- Allowances: the time at which a key's debt will have been forgiven.

function ops.debt(name, per_minute)
  return math.max(0, (tonumber(get('debt:' .. name)) or 0) - now) * per_minute / 60
end

function ops.spend(name, tokens, per_minute)
  local seconds = (ops.debt(name, per_minute) + tokens) * 60 / per_minute
  return set('debt:' .. name, string.format('%.6f', now + seconds), seconds)
end

function ops.owe_at_least(name, tokens, per_minute)
  return ops.spend(name, math.max(0, tokens - ops.debt(name, per_minute)), per_minute)
end

-- A replica that has lapsed, or has yet to refill a new ledger, gets no answers until it joins.
local operations = cjson.decode(ARGV[4])
local is_member = epoch.id == known_epoch and is_live(replica) and has_our_writes()
if not is_member and not (operations[1] and operations[1][1] == 'join') then return 'null' end
return cjson.encode(run(operations))
