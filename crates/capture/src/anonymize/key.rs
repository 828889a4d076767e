//! The secret that every replacement is derived from.

use std::hash::Hasher;

use siphasher::{sip::SipHasher24, sip128};

/// Keeps the hashes of different kinds of thing apart.
#[derive(Clone, Copy)]
pub(super) enum HashDomain {
    Address,
    Mac,
    Name,
    Text,
}

#[derive(Clone)]
pub struct Key([u8; 16]);

impl Key {
    /// A shorter secret could be found by trying them all against one guessed address.
    pub const MIN_SECRET: usize = 16;

    /// A new secret, as a line of text.
    pub fn new_secret() -> Result<String, getrandom::Error> {
        let mut bytes = [0; 16];
        getrandom::fill(&mut bytes)?;
        Ok(format!("{:032x}\n", u128::from_be_bytes(bytes)))
    }

    /// White space around the secret does not count. `None` if it is too short.
    pub fn from_secret(secret: &[u8]) -> Option<Self> {
        let secret = Some(secret.trim_ascii()).filter(|secret| secret.len() >= Self::MIN_SECRET)?;
        Some(Self(sip128::SipHasher24::new().hash(secret).as_bytes()))
    }

    /// The same on every machine, whatever its byte order.
    pub(super) fn hash(&self, domain: HashDomain, parts: &[&[u8]]) -> u64 {
        let mut hasher = SipHasher24::new_with_key(&self.0);
        hasher.write(&[domain as u8]);
        for part in parts {
            hasher.write(&(part.len() as u32).to_be_bytes());
            hasher.write(part);
        }
        hasher.finish()
    }
}
