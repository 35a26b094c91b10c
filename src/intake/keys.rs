//! The two secret keys that let dlqd store something about personal data without storing the data itself.

use std::io::Write;
use std::path::Path;
use std::{fs, io};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use ring::aead::{Aad, CHACHA20_POLY1305, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use ring::hmac;
use siphasher::sip::SipHasher13;

use crate::model::{Identity, LetterKey};

/// The file in the data folder that holds the `SealKey`.
const SEAL_KEY_FILE: &str = "names.key";
/// What every sealed text starts with.
const SEALED_PREFIX: &str = "sealed:";

/// The key for hashing ids, which may be personal data. The ledger holds it.
#[derive(Clone, Copy, Default)]
pub struct HashKey(pub [u8; 16]);

impl HashKey {
    /// Hashes coordinates such as (source, queue, job id, time).
    pub fn identity(&self, coordinates: impl serde::Serialize) -> Identity {
        // The result is stored, so it rests on postcard's stable encoding. `Hash` may differ between compilers.
        let bytes = postcard::to_extend(&coordinates, Vec::with_capacity(128)).unwrap_or_default();
        self.hash_bytes(&bytes)
    }

    /// The key of the dead letter that its broker knows by `address`. `PARTITION@OFFSET` is a position in a log.
    pub fn letter_key(&self, address: &str) -> LetterKey {
        match parse_position(address) {
            Some((partition, offset)) => LetterKey::from_position(partition, offset),
            None => LetterKey::from_hash(self.hash_bytes(address.as_bytes())),
        }
    }

    pub fn hash_bytes(&self, bytes: &[u8]) -> Identity {
        Identity(SipHasher13::new_with_key(&self.0).hash(bytes))
    }
}

fn parse_position(address: &str) -> Option<(u16, u64)> {
    let (partition, offset) = address.split_once('@')?;
    partition.parse().ok().zip(offset.parse().ok())
}

/// The key for encrypting ("sealing") a cursor or locator that holds the real name of a masked queue.
///
/// A source must read these back, so a hash would not do. The key has a file of its own, so that a copy of the ledger
/// does not reveal the names. The cipher is ChaCha20-Poly1305.
#[derive(Clone, Copy)]
pub struct SealKey([u8; 32]);

impl SealKey {
    /// Reads the key from the data folder, or creates it there.
    pub fn load_or_create(folder: &Path) -> io::Result<Self> {
        let path = folder.join(SEAL_KEY_FILE);
        if path.exists() {
            let damaged = |_| io::Error::other(format!("{SEAL_KEY_FILE} is damaged: restore it, or delete it"));
            return fs::read(&path)?.try_into().map(Self).map_err(damaged);
        }
        let mut key = [0; 32];
        getrandom::fill(&mut key).expect("the system provides random bytes");
        // Only its owner can read this file, and it gets its name once it is whole.
        let mut file = tempfile::NamedTempFile::new_in(folder)?;
        file.write_all(&key)?;
        file.as_file().sync_all()?;
        file.persist(path)?;
        Ok(Self(key))
    }

    /// Encrypts a text. The same text always gives the same result, so a sealed text can be a key in the ledger.
    pub fn seal(&self, text: &str) -> String {
        // The nonce is a keyed hash of the text, so two different texts do not share one.
        let hash = self.derive(b"nonce:", text.as_bytes());
        let nonce = &hash.as_ref()[..NONCE_LEN];
        let mut encrypted = text.as_bytes().to_vec();
        let unique = Nonce::try_assume_unique_for_key(nonce).expect("the nonce has the right length");
        self.cipher()
            .seal_in_place_append_tag(unique, Aad::empty(), &mut encrypted)
            .expect("the text is under 256 GiB");
        format!("{SEALED_PREFIX}{}", BASE64_STANDARD.encode([nonce, &encrypted].concat()))
    }

    /// Decrypts a sealed text, and returns any other text as it is. Returns `None` if another key sealed it.
    pub fn unseal(&self, stored: &str) -> Option<String> {
        let Some(encoded) = stored.strip_prefix(SEALED_PREFIX) else { return Some(stored.to_owned()) };
        let mut bytes = BASE64_STANDARD.decode(encoded).ok()?;
        let (nonce, encrypted) = bytes.split_at_mut_checked(NONCE_LEN)?;
        let nonce = Nonce::try_assume_unique_for_key(nonce).ok()?;
        let text = self.cipher().open_in_place(nonce, Aad::empty(), encrypted).ok()?;
        String::from_utf8(text.to_vec()).ok()
    }

    /// The key for hashing masked ids and kept values. It is not in the ledger, so a copy of the ledger is not enough
    /// to try out guesses at them.
    pub fn value_key(&self) -> HashKey {
        HashKey(self.derive(b"values:", b"").as_ref()[..16].try_into().expect("SHA-256 gives 32 bytes"))
    }

    fn cipher(&self) -> LessSafeKey {
        let key = UnboundKey::new(&CHACHA20_POLY1305, self.derive(b"cipher:", b"").as_ref());
        LessSafeKey::new(key.expect("SHA-256 gives a key of the right length"))
    }

    /// Derives 32 secret bytes from this key. Each `purpose` gives unrelated bytes.
    fn derive(&self, purpose: &[u8], input: &[u8]) -> hmac::Tag {
        hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, &self.0), &[purpose, input].concat())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_key_of_the_same_folder_opens_a_sealed_text() {
        let [home, elsewhere] = [(); 2].map(|()| tempfile::TempDir::new().unwrap());
        let key_of = |folder: &tempfile::TempDir| SealKey::load_or_create(folder.path()).unwrap();
        let text = "cursor/mail-ann@example.com/".repeat(5);
        let sealed = key_of(&home).seal(&text);
        assert!(!sealed.contains("ann@"));
        assert_eq!(key_of(&home).unseal(&sealed), Some(text));
        assert_eq!(key_of(&elsewhere).unseal(&sealed), None);
        assert_eq!(key_of(&elsewhere).unseal("plain").as_deref(), Some("plain"));
    }
}
