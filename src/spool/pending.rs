//! Messages on their way to the disk, already in the blocks that they will be written as.

use std::collections::VecDeque;
use std::sync::Arc;

use super::block::MAX_BODY_BYTES;
use super::segment::{Log, MESSAGES, Summary};
use crate::model::{Catalog, Message, varint};

/// A block is closed at this size, which is what one damaged bit can cost.
const FULL_BLOCK_BYTES: usize = 2048;
/// While the disk fails or lags, the oldest blocks beyond this are dropped.
const MAX_BYTES: usize = 512 << 10;

pub struct Block {
    pub log: Log,
    pub catalog: Arc<Catalog>,
    pub body: Vec<u8>,
    pub summary: Summary,
    pub messages: u64,
}

impl Block {
    fn weight(&self) -> usize {
        2 * size_of::<Self>() + self.body.len()
    }
}

#[derive(Default)]
pub struct Pending {
    blocks: VecDeque<Block>,
    bytes: usize,
}

impl Pending {
    pub fn is_empty(&self) -> bool {
        self.blocks.is_empty()
    }

    pub fn front(&self) -> Option<&Block> {
        self.blocks.front()
    }

    /// False if no block can hold the message.
    pub fn push(
        &mut self,
        log: Log,
        catalog: &Arc<Catalog>,
        topic: &str,
        seq: u64,
        message: Message<'_>,
    ) -> bool {
        const LONGEST_RECORD_HEAD: usize = 32;
        if FULL_BLOCK_BYTES + LONGEST_RECORD_HEAD + message.values.len() > MAX_BODY_BYTES {
            return false;
        }
        let last = self.blocks.iter().rposition(|block| block.log == log);
        let open = last.filter(|&at| {
            self.blocks[at].body.len() < FULL_BLOCK_BYTES
                && self.blocks[at].catalog.hash == catalog.hash
        });
        let at = open.unwrap_or_else(|| {
            let block = Block {
                log,
                catalog: catalog.clone(),
                body: vec![MESSAGES],
                summary: Summary::default(),
                messages: 0,
            };
            self.bytes += block.weight();
            self.blocks.push_back(block);
            self.blocks.len() - 1
        });
        let block = &mut self.blocks[at];
        self.bytes -= block.weight();
        varint::put(&mut block.body, seq);
        message.pack(&mut block.body);
        block.summary.add(topic, seq..seq + 1);
        block.messages += 1;
        self.bytes += block.weight();
        true
    }

    pub fn pop(&mut self) -> Option<Block> {
        self.blocks.pop_front().inspect(|block| self.bytes -= block.weight())
    }

    pub fn pop_if_overfull(&mut self) -> Option<Block> {
        (self.bytes > MAX_BYTES).then(|| self.pop())?
    }

    pub fn put_back(&mut self, blocks: Vec<Block>) {
        for block in blocks.into_iter().rev() {
            self.bytes += block.weight();
            self.blocks.push_front(block);
        }
    }

    /// The lowest number of `topic` that is here.
    pub fn first_seq(&self, topic: &str) -> Option<u64> {
        let mut summaries = self.blocks.iter().flat_map(|block| block.summary.iter());
        summaries.find(|(name, _)| ***name == *topic).map(|(_, seqs)| seqs.start)
    }
}
