//! Harms a member's db as a bad disk would, and looks at the evidence that healing leaves.

use std::fs;
use std::os::unix::fs::FileExt;

use crate::Member;

impl Member {
    /// Overwrites each occurrence of `text` in the db. It writes in place, so a running member sees it too.
    #[track_caller]
    pub fn alter_db(&self, text: &str, replacement: &str) {
        assert_eq!(text.len(), replacement.len(), "nothing else in the db may move");
        let places = places_in(&fs::read(self.db()).unwrap(), text);
        assert!(!places.is_empty(), "the db does not hold {text:?}");
        let db = fs::File::options().write(true).open(self.db()).unwrap();
        for offset in places {
            db.write_all_at(replacement.as_bytes(), offset).unwrap();
        }
    }

    /// Deletes `member/retcd`, if there is one. The next start takes the db to be right as it finds it, so an
    /// altered value then is a divergence, and no longer damage.
    pub fn delete_checksums(&self) {
        let own_dir = self.data_dir().join("member/retcd");
        if own_dir.exists() {
            fs::remove_dir_all(own_dir).unwrap();
        }
    }

    /// The file names of the replaced dbs that the member keeps as evidence.
    pub fn kept_dbs(&self) -> Vec<String> {
        let mut names = Vec::new();
        // A test may have started the member on another dir.
        let Ok(entries) = fs::read_dir(self.data_dir().join("member/snap")) else { return names };
        for entry in entries {
            let name = entry.unwrap().file_name().to_string_lossy().into_owned();
            if name.starts_with("db.damaged-") || name.starts_with("db.diverged-") {
                names.push(name);
            }
        }
        names
    }

    pub fn delete_kept_dbs(&self) {
        for name in self.kept_dbs() {
            fs::remove_file(self.db().with_file_name(name)).unwrap();
        }
    }

    /// Checks that the member keeps one replaced db, that its name begins with `prefix`, and that `text` is
    /// in it and not in the db in use. Then deletes it.
    #[track_caller]
    pub fn take_evidence(&self, prefix: &str, text: &str) {
        let kept = self.kept_dbs();
        assert!(kept.len() == 1 && kept[0].starts_with(prefix), "{} keeps {kept:?}", self.name());
        let evidence = fs::read(self.db().with_file_name(&kept[0])).unwrap();
        assert!(!places_in(&evidence, text).is_empty(), "the evidence lacks {text:?}");
        assert!(places_in(&fs::read(self.db()).unwrap(), text).is_empty(), "the db still holds {text:?}");
        self.delete_kept_dbs();
    }

    /// Checks that the running retcd has found no damage, and has been neither fenced nor healed.
    #[track_caller]
    pub fn assert_needed_no_healing(&self) {
        for series in
            ["retcd_damaged_pages", "retcd_fences_total", "retcd_heals_total", "retcd_heal_failures_total"]
        {
            assert_eq!(self.metric(series), Some(0.0), "{series} of {}", self.name());
        }
        assert_eq!(self.kept_dbs(), [""; 0]);
    }
}

fn places_in(bytes: &[u8], text: &str) -> Vec<u64> {
    let mut places = Vec::new();
    for (offset, window) in bytes.windows(text.len()).enumerate() {
        if window == text.as_bytes() {
            places.push(offset as u64);
        }
    }
    places
}
