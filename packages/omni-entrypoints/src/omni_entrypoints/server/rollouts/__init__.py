"""What trainers sample with: token ids in and out, rendered chats, and speech with its codes."""
