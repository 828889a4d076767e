-- Shows viptrace's captures in Wireshark and tshark. Copy it into the "Personal Lua Plugins" folder, which
-- Help > About Wireshark > Folders names. It reads version 1 of docs/capture-format.md.

local protocol = Proto("viptrace", "viptrace")
local note_protocol = Proto("viptrace_note", "viptrace note")

local fields = {
  node = ProtoField.string("viptrace.node", "Node"),
  step = ProtoField.string("viptrace.step", "Step"),
  link = ProtoField.string("viptrace.link", "Interface"),
  nat = ProtoField.string("viptrace.nat", "After NAT"),
  reason = ProtoField.string("viptrace.reason", "Drop reason"),
  rule = ProtoField.string("viptrace.rule", "Rule"),
  pod = ProtoField.string("viptrace.pod", "Pod"),
  src_pod = ProtoField.string("viptrace.src_pod", "Source pod"),
  dst_pod = ProtoField.string("viptrace.dst_pod", "Destination pod"),
  service = ProtoField.string("viptrace.service", "Service"),
  mark = ProtoField.uint32("viptrace.mark", "Mark", base.HEX),
  note = ProtoField.string("viptrace.note", "Note"),
}
protocol.fields = fields

local comment_field = Field.new("frame.comment")
local address_fields = {
  src = { Field.new("ip.src"), Field.new("ipv6.src") },
  dst = { Field.new("ip.dst"), Field.new("ipv6.dst") },
}

local NOTE_ETHER_TYPE = 0x88b5
local LAST_PIECE, EARLIER_PIECE, OBSERVATION = 0, 1, 2
local OBSERVATION_STAMP_BYTES = 53

-- JSON as viptrace writes it, with no white space. Wireshark's Lua has no reader of its own.

local function read_string(text, at)
  local from = at + 1
  at = text:find('["\\]', from)
  while text:sub(at, at) == "\\" do
    at = text:find('["\\]', at + 2)
  end
  local unescaped = text:sub(from, at - 1):gsub("\\(.)", { ['"'] = '"', ["\\"] = "\\" })
  return unescaped, at + 1
end

local function read_value(text, at)
  local first = text:sub(at, at)
  if first == '"' then
    return read_string(text, at)
  end
  if first ~= "{" and first ~= "[" then
    local word = text:match("^[^,%]}]+", at)
    return tonumber(word) or (word == "true" or nil), at + #word
  end
  local values, last = {}, first == "{" and "}" or "]"
  if text:sub(at + 1, at + 1) == last then
    return values, at + 2
  end
  repeat
    local key = #values + 1
    if first == "{" then
      key, at = read_string(text, at + 1)
    end
    values[key], at = read_value(text, at + 1)
  until text:sub(at, at) == last
  return values, at + 1
end

-- What the notes have said so far of each trace, and what each frame meant when it was first read.

local traces, frames = {}, {}

function protocol.init()
  traces, frames = {}, {}
end

local function trace_of(stamp)
  local id = stamp(1, 4):le_uint()
  traces[id] = traces[id] or { slots = {}, links = {}, pods = {}, services = {}, pieces = {} }
  return traces[id]
end

local function full_name(name)
  return name.namespace .. "/" .. name.name
end

local function learn_names(trace, kind, object)
  if kind ~= "pod" and kind ~= "service" or object.host_network then
    return nil
  end
  for _, address in ipairs(object.addresses) do
    trace[kind .. "s"][address] = full_name(object.name)
  end
  for _, endpoint in ipairs(object.endpoints or {}) do
    trace.pods[endpoint.address] = trace.pods[endpoint.address] or endpoint.pod and full_name(endpoint.pod)
  end
  return full_name(object.name)
end

-- A value of one of several kinds is the kind's name, or an object with that name as its only key.
local function kind_of(value)
  if type(value) == "table" then
    return next(value)
  end
  return value, nil
end

-- Returns the note's kind, and what it is about.
local function learn(trace, json)
  local kind, value = next((read_value(json, 1)))
  if kind == "start" then
    trace.node = value.node
    return kind, value.subject .. " on " .. value.node
  elseif kind == "point" or kind == "nat" then
    trace.slots[value.slot] = value.value
  elseif kind == "fact" then
    kind, value = kind_of(value)
    if kind == "link" then
      trace.links[value.index] = value.name
      return kind, value.name
    elseif kind == "cluster" then
      kind, value = kind_of(value)
      return kind, learn_names(trace, kind, value)
    elseif type(value) == "table" then
      return kind, value.net or value.to or value.name
    end
  end
  return kind, nil
end

local function read_note(stamp, tvb)
  local trace = trace_of(stamp)
  table.insert(trace.pieces, tvb:raw(14, math.min(stamp(13, 4):le_uint(), tvb:len() - 14)))
  if stamp(0, 1):uint() == EARLIER_PIECE then
    return { trace = trace, note = "piece" }
  end
  local is_whole, kind, subject = pcall(learn, trace, table.concat(trace.pieces))
  trace.pieces = {}
  return { trace = trace, note = is_whole and kind or "damaged", subject = is_whole and subject or nil }
end

local function add_rule(rules, explanation)
  local trail = explanation and explanation.trail
  if trail and trail.rule then
    local comment = trail.rule.comment and (' "' .. trail.rule.comment .. '"') or ""
    table.insert(rules, trail.table .. "/" .. trail.rule.chain .. comment)
  end
end

local function read_observation(stamp, words)
  local trace = trace_of(stamp)
  local frame = { trace = trace, words = words, rules = {}, step = words:match("^%a+") }
  frame.link = trace.links[stamp(30, 4):le_uint()]
  frame.mark = stamp(42, 4):le_uint()
  local point, detail = kind_of(trace.slots[stamp(18, 2):le_uint()])
  if point == "drop" then
    frame.reason = detail.reason or detail["function"]
    add_rule(frame.rules, detail.rule)
  elseif point == "rule" then
    add_rule(frame.rules, detail)
  end
  local nat = trace.slots[stamp(20, 2):le_uint()] or {}
  add_rule(frame.rules, nat.dnat)
  add_rule(frame.rules, nat.snat)
  return frame
end

-- A name may be learnt after the packet, and an address may pass to another pod later, so the first name stays.
local function name_ends(frame)
  for side, readers in pairs(address_fields) do
    for _, read in ipairs(readers) do
      for _, found in ipairs({ read() }) do
        local address = found.display:match("[%x.:]+%)?$"):gsub("%)", "")
        frame[side .. "_pod"] = frame[side .. "_pod"] or frame.trace.pods[address]
        frame.service = frame.service or frame.trace.services[address]
      end
    end
  end
end

local function read_frame(tvb)
  for _, comment in ipairs({ comment_field() }) do
    local words, encoded = comment.value:match("^(.*) viptrace1:([%w+/]+)")
    local bytes = encoded and ByteArray.new(encoded .. ("="):rep(-#encoded % 4), true):base64_decode()
    if bytes and bytes:len() >= 17 then
      local stamp = bytes:tvb("viptrace stamp")
      local kind = stamp(0, 1):uint()
      if kind == LAST_PIECE or kind == EARLIER_PIECE then
        return read_note(stamp, tvb)
      elseif kind == OBSERVATION and bytes:len() >= OBSERVATION_STAMP_BYTES then
        return read_observation(stamp, words)
      end
    end
  end
  return false
end

function protocol.dissector(tvb, pinfo, tree)
  if frames[pinfo.number] == nil then
    frames[pinfo.number] = read_frame(tvb)
  end
  local frame = frames[pinfo.number]
  if not frame then
    return
  end
  local branch = tree:add(protocol)
  local function add(field, value)
    if value then
      branch:add(field, value)
    end
  end
  add(fields.node, frame.trace.node)
  if frame.note then
    add(fields.note, frame.note)
    pinfo.cols.info = "Note: " .. frame.note .. (frame.subject and " " .. tostring(frame.subject) or "")
    return
  end
  name_ends(frame)
  for _, name in ipairs({ "step", "link", "reason", "src_pod", "dst_pod", "service", "mark" }) do
    add(fields[name], frame[name])
  end
  add(fields.pod, frame.src_pod)
  add(fields.pod, frame.dst_pod)
  for nat in frame.words:gmatch(", after ([%a-]+)") do
    add(fields.nat, nat)
  end
  for _, rule in ipairs(frame.rules) do
    add(fields.rule, rule)
  end
  branch:append_text(", " .. frame.words)
  pinfo.cols.info:prepend("[" .. frame.words .. "] ")
end

-- Others may use this EtherType too, and their frames do not begin as JSON does.
function note_protocol.dissector(tvb, pinfo, tree)
  if tvb:raw(0, 2) ~= '{"' then
    return 0
  end
  Dissector.get("json"):call(tvb, pinfo, tree)
  pinfo.cols.protocol = "viptrace"
  return tvb:len()
end

DissectorTable.get("ethertype"):add(NOTE_ETHER_TYPE, note_protocol)
register_postdissector(protocol)
