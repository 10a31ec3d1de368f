package main

import (
	"context"
	"io"
	"slices"
	"sync"

	"google.golang.org/genproto/googleapis/bytestream"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

// Nothing in this file knows of RDMA.

const (
	chunkSize = 256 << 10
	maxBlob   = 1 << 30
)

type store struct {
	bytestream.UnimplementedByteStreamServer
	mu    sync.Mutex
	blobs map[string][]byte
}

func (s *store) find(name string) ([]byte, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if blob, ok := s.blobs[name]; ok {
		return blob, nil
	}
	return nil, status.Errorf(codes.NotFound, "no blob %q", name)
}

func (s *store) QueryWriteStatus(
	_ context.Context,
	req *bytestream.QueryWriteStatusRequest,
) (*bytestream.QueryWriteStatusResponse, error) {
	blob, err := s.find(req.ResourceName)
	return &bytestream.QueryWriteStatusResponse{CommittedSize: int64(len(blob)), Complete: true}, err
}

func (s *store) Read(req *bytestream.ReadRequest, stream bytestream.ByteStream_ReadServer) error {
	if req.ReadOffset != 0 || req.ReadLimit != 0 {
		return status.Error(codes.Unimplemented, "only whole blobs can be read")
	}
	blob, err := s.find(req.ResourceName)
	for chunk := range slices.Chunk(blob, chunkSize) {
		if err := stream.Send(&bytestream.ReadResponse{Data: chunk}); err != nil {
			return err
		}
	}
	return err
}

func (s *store) Write(stream bytestream.ByteStream_WriteServer) error {
	var name string
	var blob []byte
	for {
		req, err := stream.Recv()
		if err != nil {
			return err
		}
		if req.WriteOffset != int64(len(blob)) || len(blob)+len(req.Data) > maxBlob {
			return status.Errorf(codes.OutOfRange, "a blob is written in order, and has at most %d bytes", maxBlob)
		}
		blob = append(blob, req.Data...)
		if name == "" {
			name = req.ResourceName
		}
		if req.FinishWrite {
			s.mu.Lock()
			s.blobs[name] = blob
			s.mu.Unlock()
			return stream.SendAndClose(&bytestream.WriteResponse{CommittedSize: int64(len(blob))})
		}
	}
}

type client struct{ bytestream.ByteStreamClient }

func (c client) size(ctx context.Context, name string) (int64, error) {
	resp, err := c.QueryWriteStatus(ctx, &bytestream.QueryWriteStatusRequest{ResourceName: name})
	return resp.GetCommittedSize(), err
}

func (c client) put(ctx context.Context, name string, r io.Reader) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	stream, err := c.Write(ctx)
	if err != nil {
		return err
	}
	for offset, last := int64(0), false; !last; offset += chunkSize {
		chunk, err := io.ReadAll(io.LimitReader(r, chunkSize))
		if err != nil {
			return err
		}
		last = len(chunk) < chunkSize
		request := &bytestream.WriteRequest{ResourceName: name, WriteOffset: offset, Data: chunk, FinishWrite: last}
		if stream.Send(request) != nil {
			break // CloseAndRecv says why
		}
	}
	_, err = stream.CloseAndRecv()
	return err
}

func (c client) get(ctx context.Context, name string, w io.Writer) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	stream, err := c.Read(ctx, &bytestream.ReadRequest{ResourceName: name})
	for err == nil {
		var resp *bytestream.ReadResponse
		if resp, err = stream.Recv(); err == io.EOF {
			return nil
		} else if err == nil {
			_, err = w.Write(resp.Data)
		}
	}
	return err
}
