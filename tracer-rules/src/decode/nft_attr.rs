//! `NFTA_*` numbers from `linux/netfilter/nf_tables.h`.

/// The table's name, in every message that has one.
pub const TABLE: u16 = 1;
pub const TABLE_FLAGS: u16 = 2;
pub const TABLE_HANDLE: u16 = 4;
pub const CHAIN_NAME: u16 = 3;
pub const CHAIN_HOOK: u16 = 4;
pub const CHAIN_POLICY: u16 = 5;
pub const CHAIN_TYPE: u16 = 7;
pub const CHAIN_COUNTERS: u16 = 8;
pub const HOOK_NUMBER: u16 = 1;
pub const HOOK_PRIORITY: u16 = 2;
pub const HOOK_DEVICE: u16 = 3;
pub const HOOK_DEVICES: u16 = 4;
pub const RULE_CHAIN: u16 = 2;
pub const RULE_HANDLE: u16 = 3;
pub const RULE_EXPRESSIONS: u16 = 4;
pub const RULE_USERDATA: u16 = 7;
pub const LIST_ITEM: u16 = 1;
pub const EXPR_NAME: u16 = 1;
pub const EXPR_DATA: u16 = 2;
pub const DATA_VALUE: u16 = 1;
pub const DATA_VERDICT: u16 = 2;
pub const VERDICT_CODE: u16 = 1;
pub const VERDICT_CHAIN: u16 = 2;
pub const COUNTER_PACKETS: u16 = 2;
pub const SET_NAME: u16 = 2;
pub const SET_FLAGS: u16 = 3;
pub const SET_KEY_LEN: u16 = 5;
pub const SET_HANDLE: u16 = 16;
pub const SET_ELEMENTS: u16 = 3;
pub const GENERATION_ID: u16 = 1;
